"""Commands in processes of their own, to be killed or launched together. They fork from one that has the imports."""

import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import yaml
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from support import ROOT

import uniter_command

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["modeling_uniter.training.demo", "modeling_uniter.search.querying"])


def _run(arguments, log, environment, prepare):
    os.setpgid(0, 0)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)
    for stream, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{log}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream)
    if prepare:
        prepare()
    sys.exit(uniter_command.main(arguments))


class Command:
    def __init__(self, arguments, log, environment=None, prepare=None):
        self.log = log
        environment = {"HF_ASSETS_CACHE": os.environ["HF_ASSETS_CACHE"]} | (environment or {})
        self.process = CONTEXT.Process(target=_run, args=(list(map(str, arguments)), log, environment, prepare))
        self.process.start()

    def output(self, suffix="out"):
        return self.log.with_name(f"{self.log.name}.{suffix}").read_text("utf-8")

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert self.process.is_alive() and time.monotonic() < deadline, self.output("err")[-3000:]
            time.sleep(0.001)

    def signal(self, number):
        """To its loader workers too, as terminals and schedulers send it."""
        try:
            os.killpg(self.process.pid, number)
        except ProcessLookupError:  # it has ended, or has no group yet
            self.process.kill()

    def end(self):
        self.process.join(240)
        if self.process.is_alive():
            self.signal(signal.SIGKILL)
            raise AssertionError(f"It hangs: {self.output('err')[-3000:]}")
        return self.process.exitcode

    def succeed(self):
        assert self.end() == 0, self.output("err")[-3000:]
        return self.output()


def launch(arguments, log, nodes=1, prepare=None):
    """Two processes, with the variables that torchrun sets."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared |= {"LOCAL_WORLD_SIZE": str(2 // nodes), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    places = [{"RANK": str(rank), "LOCAL_RANK": str(rank // nodes)} for rank in range(2)]
    return [Command(arguments, log.with_name(log.name + place["RANK"]), shared | place, prepare) for place in places]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def limit_file_size(size):
    """To a writer, this is a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def die_at_rename(folder, count):
    """The process is killed once `count` files have got their final names in the folder, just before the next does."""
    done = itertools.count()

    def watch(event, arguments):
        if event == "os.rename" and (target := Path(arguments[1])).is_relative_to(folder):
            is_final = not any(part.startswith(".") for part in target.relative_to(folder).parts)
            if is_final and next(done) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def flags(options):
    return [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]


def shard_on_the_cpu():
    """The example's configuration. Accelerate applies one only on accelerators, though PyTorch shards anywhere."""
    example = yaml.safe_load((ROOT / "examples" / "fsdp.yaml").read_text("utf-8"))["fsdp_config"]
    os.environ.update({name.upper(): str(value) for name, value in example.items()})
    os.environ["FSDP_TRANSFORMER_CLS_TO_WRAP"] = example["fsdp_transformer_layer_cls_to_wrap"]
    plain = AcceleratorState.__init__

    def init(state, *arguments, **options):
        plain(state, *arguments, **options)
        state.distributed_type = DistributedType.FSDP
        state.fsdp_plugin = vars(state).get("fsdp_plugin") or FullyShardedDataParallelPlugin()

    AcceleratorState.__init__ = init


def shorten_work(patch=setattr):
    """For tests of what is written where: a demo of few scenes, and the stored VQA model's graph without tracing it."""
    from modeling_uniter.inference import export
    from modeling_uniter.training import demo

    graph = ROOT / "tests/formats/v1/export/model.onnx"
    patch(demo, "SCENES", 50)
    patch(export, "_write_graphs", lambda model, folder, int8: shutil.copy(graph, folder))


def shorten_and_die(folder, renames):
    shorten_work()
    die_at_rename(folder, renames)
