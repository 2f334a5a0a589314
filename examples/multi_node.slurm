#!/bin/bash
# The paper's base pre-training on two machines of eight GPUs. Submit it from a folder that both see:
#     sbatch examples/multi_node.slurm
# At the time limit the run saves. Submitting it again goes on from there.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=40
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue

# Slurm warns 120 s before the limit, but torchrun kills its workers 30 s after a signal unless it is told to wait.
# If your torchrun has no --shutdown-timeout, an update and a save must fit in those 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=115

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m uniter_command train pretrain --recipe examples/paper_corpora.yaml \
    --dataloader-num-workers 4 --save-total-limit 3 --output-dir uniter-base
