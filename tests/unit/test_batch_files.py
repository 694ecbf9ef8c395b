"""Tables and arrays as people save them."""

import csv
import gzip
import io
import json
import random

import pytest

from dllm_backend.validation import unknown_name
from dllm_client import InvalidRequest
from dllm_client.commands.batch.lines import read_lines
from dllm_client.commands.batch.tasks import Keys, Options, Task


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    found = []
    for line in read_lines(folder / name):
        try:
            (task := Task()).read(line, Options(str), Keys([]))
            found.append((line.number, task.prompt, task.extra))
        except InvalidRequest as error:
            found.append((line.number, str(error)))
    return found


def test_whatever_pythons_csv_writes_is_read_back(tmp_path):
    rng, letters = random.Random(0), ["a", "é", "世", ",", ";", "\t", '"', "|", "\n", "{", " "]
    for _ in range(500):
        header = rng.sample(["Prompt", "note", "a, b"], 3)[: rng.randrange(1, 4)]
        header += ["Prompt"] * ("Prompt" not in header)
        rows = [{k: f"<{''.join(rng.choices(letters, k=4))}>" for k in header} for _ in range(3)]
        if any("\t" in cell and "\n" in cell for row in rows for cell in row.values()):
            continue  # in TSV that may read two ways, and is then refused
        writer = csv.DictWriter(
            text := io.StringIO(),
            header,
            delimiter=rng.choice(",;\t"),
            quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        )
        writer.writeheader()
        writer.writerows(rows)
        content = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        name = rng.choice(["a.csv", "A.TSV", "a", "a.csv.gz"])
        found = read(tmp_path, name, gzip.compress(content) if "gz" in name else content)
        assert [own[1:] for own in found] == [(row.pop("Prompt"), row) for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "prompt\nyes, please\n", [(2, "yes, please", {})]),
        ("a.csv", "sep=;\nprompt;n\nx;1", [(3, "x", {"n": "1"})]),
        (
            "a.csv",
            "My list,\n,\n Prompt ,\nx,\n,\ny,z",
            [(4, "x", {}), (6, "y", {"column 2": "z"})],
        ),
        ("a.csv", 'n, prompt\n1, "a,\r\nb"\n2,c', [(2, "a,\nb", {"n": "1"}), (4, "c", {"n": "2"})]),
        ("a.csv", "prompt,n\nx", [(2, "x", {"n": ""})]),
        ("a.txt", "prompt\tn\r\nx\t1\r\n", [(2, "x", {"n": "1"})]),
        ("a.txt", "prompt\nx,y", [(1, "prompt", {}), (2, "x,y", {})]),
        (
            "a",
            "say quick, prompt, fast\nb, c",
            [(1, "say quick, prompt, fast", {}), (2, "b, c", {})],
        ),
        ("a", "sep=;\nn;prompt\n1;x", [(3, "x", {"n": "1"})]),
        ("a.csv", "prompt,messages\nx,[]", [(2, "x", {"messages": "[]"})]),
        ("a.tsv", 'prompt\tn\n"Hi" in French\t1', [(2, '"Hi" in French', {"n": "1"})]),
        ("a.tsv", "n\ttext_input\n1\t  return x", [(2, "  return x", {"n": "1"})]),
        ("a", "[INST] x\ny", [(1, "[INST] x", {}), (2, "y", {})]),
        ("a.json", '[\n "x",\n {"prompt": "y"}\n]', [(1, "x", {}), (2, "y", {})]),
        ("a.json", '{\n "prompt": "y"\n}', [(1, "y", {})]),
    ],
)
def test_forms(tmp_path, name, content, expected):
    assert read(tmp_path, name, content) == expected


def test_a_bad_row_costs_no_other(tmp_path):
    wide, legacy, good = read(tmp_path, "a.csv", "prompt,n\na, b,1\ncafé,2\nc,3".encode("cp1252"))
    assert "more cells than the header" in wide[1] and "not UTF-8" in legacy[1]
    assert good == (4, "c", {"n": "3"})


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.csv", "question,n\nx,1", "no column is headed prompt; the first line is 'question,n'"),
        ("a.csv", "prompt,Prompt\nx,y", "2 columns are headed 'prompt'"),
        ("a.csv", 'prompt,n\nx,1\n"y,2\nz,3', "line 3 has a quotation mark"),
        ("a.csv", "prompt,n\n", "holds no prompts"),
        ("a.json", '["x",]', "starts a JSON array, but is not valid JSON.*column 6"),
        ("a", '[\n{"prompt": "x"},\n]', "starts a JSON array"),
        ("a.csv", "text,kind\nx,prompt\ny,answer", "no column is headed prompt"),
        ("a.tsv", 'prompt\tn\n"To be\t1\n12"\t2', "line 2 could be a row, or start a quoted cell"),
        ("a.gz", gzip.compress(b"x", mtime=0)[:-4], "damaged gzip"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, named):
    with pytest.raises(InvalidRequest, match=named):
        read(tmp_path, name, content)


def test_only_a_near_name_is_hinted_at():
    assert unknown_name("parameter", "banana", ["max_tokens", "n"]) == "unknown parameter 'banana'"
    assert unknown_name("parameter", "maxTokens", ["max_tokens", "n"]).endswith("'max_tokens'")


@pytest.mark.parametrize("piece", [4, 5, 7, 64])
def test_where_a_file_is_cut_into_pieces_makes_no_difference(tmp_path, monkeypatch, piece):
    rng = random.Random(piece)
    monkeypatch.setattr("dllm_client.commands.batch.lines.PIECE", piece)
    for _ in range(200):
        values = ["é世\n", -1.5e-7, 123456, True, None, "\U0001f30d" * 9, {"a": [{}, "]"]}]
        items = rng.choices(values, k=rng.randrange(1, 6))
        text = json.dumps(items, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        (file := tmp_path / "a.json").write_text(text, rng.choice(["utf-8-sig", "utf-16"]))
        assert [json.loads(line.text) for line in read_lines(file)] == items
        file.write_text(broken := text[: rng.randrange(1, len(text))], "utf-8")
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(broken)
        place = f"line {expected.value.lineno} column {expected.value.colno}$"
        with pytest.raises(InvalidRequest, match=place):
            read_lines(file)

        ends = rng.choices(["\n", "\r\n", "\r\r\n", "\r", "\r\n\ufeff"], k=5)
        content = "".join(f"é{number}{end}" for number, end in enumerate(ends, 1)) + "\x1a"
        assert read(tmp_path, "a.txt", content) == [(n, f"é{n}", {}) for n in range(1, 6)]
