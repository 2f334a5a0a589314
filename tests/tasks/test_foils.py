import pytest
from support import ROOT, read_lines, write_lines

import modeling_uniter as mu

STORED = ROOT / "tests/formats/v1"


@pytest.fixture
def rows():
    pairs = read_lines(STORED / "pairs.jsonl")[:8]
    others = (pairs[place - 1]["text"] for place in range(8))
    return [{"image": row["image"], "text": row["text"], "foil": foil} for row, foil in zip(pairs, others, strict=True)]


def test_foils_are_scored_as_search_scores(rows):
    index = mu.SearchIndex(STORED / "index", STORED / "model")
    for row, record in zip(
        rows, mu.predict(STORED / "model", rows, regions=STORED / "store", task="foils"), strict=True
    ):
        true, false = (
            next(
                hit["score"]
                for hit in index.search(row[column], top_k=999, rerank=False)
                if hit["image"] == row["image"]
            )
            for column in ("text", "foil")
        )
        assert record["is_right"] == (true > false) or abs(true - false) < 0.02


def test_a_tie_is_wrong_and_every_foil_must_be_beaten(rows):
    def accuracy(rows):
        return mu.evaluate_model(STORED / "model", rows, regions=STORED / "store", task="foils")["accuracy"]

    swapped = [row | {"text": row["foil"], "foil": row["text"]} for row in rows]
    assert accuracy(rows) + accuracy(swapped) == 100
    assert accuracy([row | {"foil": [row["foil"], row["text"]]} for row in rows + swapped]) == 0


def test_groups_have_the_scores_of_their_own_rows(rows, uniter, tmp_path):
    kinds = ["place", None, 3, "place"] * 2
    table = write_lines(tmp_path / "t.jsonl", [row | {"Kind": kind} for row, kind in zip(rows, kinds, strict=True)])
    command = ["evaluate", STORED / "model", "--task", "foils", "--regions", STORED / "store", "--data"]
    groups = uniter(*command, table, "--group-by", "kind")["groups"]
    alone = uniter(*command, write_lines(tmp_path / "u.jsonl", rows[2::4]))
    assert {name: group["count"] for name, group in groups.items()} == {"": 2, "3": 2, "place": 4}
    assert groups["3"] == alone | {"count": 2}
    assert len(uniter(*command, table, "--group-by", "image")["groups"]) == len({row["image"] for row in rows})
    assert "no column `sort`" in uniter(*command, table, "--group-by", "sort", fails=True)
