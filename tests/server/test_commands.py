"""`generate`, `chat` and batch files."""

import gzip
import json
import os
import pty
import shutil
import signal
import subprocess

import pytest

from dllm_client import AsyncClient, Client, InvalidRequest
from dllm_client.client import send_async
from dllm_client.commands.batch.lines import read_lines
from dllm_client.commands.batch.results import ResultFile
from dllm_client.commands.batch.run import Batch
from dllm_client.commands.batch.tasks import Options
from dllm_client.commands.target import Target
from support.engine import user
from support.server import COMMAND, ROOT, eventually, free_ports, run_cli


def in_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "100"}
    with subprocess.Popen([COMMAND, *arguments], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        try:
            while data := os.read(ours, 65536):
                shown += data
        except OSError:  # how a terminal's end is read
            os.close(ours)
    return shown.decode()


def results(path):
    return [json.loads(row) for row in path.read_text("utf-8").splitlines()]


@pytest.fixture
def batch(server, tmp_path):
    def run(content, *flags, name="prompts.jsonl", url=server.grpc):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return run_cli(
            "generate", "--url", url, "--input", tmp_path / name, "--output", run.output, *flags
        )

    run.output = tmp_path / "results.jsonl"
    return run


def test_generate_and_chat(server):
    assert run_cli("generate", "--url", server.http, "-", input="sort c a b\n").stdout == "a b c\n"
    assert (
        run_cli("chat", "--url", server.grpc, input="spell 12\nsort z y\n").stdout
        == "twelve\ny z\n"
    )
    refused = run_cli("generate", "--url", server.grpc, "x", "-p", "top_p=7")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "top_p is 7" in refused.stderr


def test_watch_redraws_in_a_terminal_and_stays_plain_in_a_pipe(server):
    arguments = ["generate", "--url", server.grpc, "--watch", "spell 1207", "-p", "threshold=1"]
    piped = run_cli(*arguments)
    assert piped.stdout == "one thousand two hundred seven\n"
    assert "6 tokens in" in piped.stderr and "tokens/s" in piped.stderr
    assert in_a_terminal(*arguments).count("░░") > 20


@pytest.mark.parametrize("watch", [[], ["--watch"]])
def test_a_models_control_characters_never_reach_the_terminal(server, watch):
    template = "template=\x1b]0;title\x07[red]\x9b2J{{9}}"
    shown = in_a_terminal("generate", "--url", server.grpc, "x", "-p", template, *watch)
    assert r"\x1b]0;title\x07[red]\x9b2J" in shown
    assert "\x1b]" not in shown and "\x07" not in shown and "\x9b" not in shown


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")],
)
@pytest.mark.parametrize("name", ["prompts.txt", "prompts.jsonl"])
def test_files_as_people_save_them(batch, name, encoding, newline):
    prompts = ["spell 7" + " \t" * name.endswith("txt"), "", "sort b a", "é\u2028世", " "]
    if name.endswith("jsonl"):
        prompts = [p.strip() and json.dumps({"prompt": p}, ensure_ascii=False) for p in prompts]
    assert (
        batch(newline.join(prompts).encode(encoding), "--max-tokens=4", name=name).returncode == 0
    )
    first, second, third = results(batch.output)
    assert [(r["line"], r["text"]) for r in (first, second)] == [(1, "seven"), (3, "a b")]
    assert (third["line"], third["num_input_tokens"]) == (4, 10)


def test_a_bad_line_costs_no_other_and_order_is_kept(batch):
    slow = {"id": "a", "prompt": "spell 9", "algorithm": "faulty", "delay": 0.3}
    lines = [
        json.dumps(slow),
        "{oops",
        '{"prompt": "x", "top_p": 7}',
        "[1]",
        '"caf\udce9"',
        '"spell 3"',
    ]
    result = batch("\n".join(lines).encode(errors="surrogateescape"))
    first, *bad, last = results(batch.output)
    assert (first["id"], first["text"], last["text"]) == ("a", "nine", "three")
    for record, named in zip(
        bad, ["not valid JSON", "top_p is 7", "exactly one", "not UTF-8"], strict=True
    ):
        assert named in record["error"]
        assert f"line {record['line']}: {record['error']}" in result.stderr
    assert result.returncode == 1


def test_an_interrupted_run_resumes(batch, server, tmp_path):
    content, flags = (
        "".join(f"parity {n}\n" for n in range(40)),
        ["-p", "algorithm=faulty", "-p", "delay=0.05"],
    )
    nowhere = f"127.0.0.1:{free_ports(1)[0]}"
    assert "no connection" in batch(content, *flags, name="in.txt", url=nowhere).stderr
    files = ["--input", tmp_path / "in.txt", "--output", batch.output]
    with subprocess.Popen(
        [COMMAND, "generate", "--url", server.grpc, *files, *flags, "--concurrency=1"],
        # A shell starts background jobs, these tests perhaps, with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        eventually(lambda: batch.output.exists() and batch.output.read_text().count("\n") >= 3)
        run.send_signal(signal.SIGINT)
    assert run.returncode == 130
    kept = batch.output.read_text()
    batch.output.write_text(kept + '{"format": 1, "li')
    assert (
        f"{kept.count(chr(10))} of them from an earlier run"
        in batch(content, *flags, name="in.txt").stderr
    )
    assert [record["text"] for record in results(batch.output)] == ["even", "odd"] * 20


@pytest.mark.parametrize("content", ["my notes", "my notes\n", '{"prompt": "spell 1"}\n'])
def test_another_file_is_never_overwritten(batch, content):
    batch.output.write_text(content)
    assert "does not hold results for this input" in batch('"spell 1"').stderr
    assert batch.output.read_text() == content


@pytest.mark.parametrize("name", ["results.jsonl", "plain text all the same.gz"])
def test_results_that_release_0_1_stored_still_resume(batch, name):
    batch.output = batch.output.with_name(name)
    shutil.copy(ROOT / "tests/stored/results-0.1.jsonl", batch.output)
    assert (
        "2 of them from an earlier run" in batch("spell 1\nspell 2\nspell 3", name="a.txt").stderr
    )
    assert [record["text"] for record in results(batch.output)] == ["one", "two", "three"]
    assert "does not hold results" in batch("spell 1\nspell 2", "--seed=1", name="a.txt").stderr


def test_a_lines_own_keys_come_back_and_a_slip_is_named(batch):
    own = {"label": 1, "topic": "a", "answer": {"x": [1]}, "text": "mine"}
    lines = [
        {"prompt": "spell 1207", "max_tokens": 1, "algorithm": "faulty", "delay": 0} | own,
        {"prompt": "spell 2", "max_token": 1},
        {"prompt": "spell 2", "Top-P": 1},
    ]
    result = batch("\n".join(map(json.dumps, lines)))
    first, second, third = results(batch.output)
    assert (first["text"], first["extra"]) == ("one", own)
    assert "'max_tokens'" in second["error"] and "'top_p'" in third["error"]
    assert result.stderr.count("'topic' is no parameter") == 1


def test_openais_batch_format(batch, server):
    chat = {"model": "any", "messages": user("spell 1207"), "max_completion_tokens": 2}
    calls = [
        ("/v1/chat/completions", chat),
        ("/v1/completions", {"prompt": "<|user|>spell 4<|assistant|>"}),
        ("/v1/responses", {"input": "spell 5"}),
        ("/v1/messages", {"messages": user("spell 6"), "max_tokens": 9}),
        ("/v1/embeddings", {"input": ["x", "y"]}),
        ("/v1/moderations", {"input": "x"}),
    ]
    lines = [
        {"custom_id": f"c{n}", "method": "POST", "url": url, "body": body}
        for n, (url, body) in enumerate(calls)
    ]
    batch("\n".join(map(json.dumps, lines)), "--temperature=0")
    *answers, embedded, refused = results(batch.output)
    found = [(r["custom_id"], r["text"].strip()) for r in answers]
    assert found == [("c0", "one thousand"), ("c1", "four"), ("c2", "five"), ("c3", "six")]
    with Client(server.grpc) as client:
        assert embedded["embeddings"][1] == pytest.approx(client.embed("y")[0], abs=1e-5)
    assert "a batch takes" in refused["error"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "Question;prompt\nspell 12;mine\n"),
        ("in.jsonl", '{"question": "spell 12", "prompt": "mine"}'),
        ("in.jsonl", json.dumps({"question": user("spell 12"), "prompt": "mine"})),
    ],
)
def test_a_flag_names_the_column_of_prompts(batch, name, content):
    assert batch(content, "--prompt-column=question", name=name).returncode == 0
    (result,) = results(batch.output)
    assert (result["text"], result["extra"]) == ("twelve", {"prompt": "mine"})
    assert "does not hold results for this input" in batch(content, name=name).stderr
    batch.output.unlink()
    assert "--prompt-column" in batch(content, "--prompt-column=other", name=name).stderr


def test_a_prompt_may_be_a_list_of_messages(batch):
    batch(json.dumps({"prompt": user("spell 12")}))
    assert results(batch.output)[0]["text"] == "twelve"


def test_a_sheet_from_standard_input_to_standard_output(server):
    sheet = "ID;Prompt;max_tokens;temperature;priority\n7;spell 1207;2;0,0;high\n8;;1;;\n"
    result = run_cli("generate", "--url", server.grpc, "--input", "-", "--output", "-", input=sheet)
    first, second = map(json.loads, result.stdout.splitlines())
    assert (first["id"], first["text"], first["extra"]["priority"]) == ("7", "one thousand", "high")
    assert (second["id"], second["error"]) == ("8", "the row's prompt is empty")


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_resuming_tries_again_what_met_its_deadline(batch, tmp_path, suffix):
    pack, unpack = (gzip.compress, gzip.decompress) if suffix else (bytes, bytes)
    content, batch.output = (
        pack(b'["spell 1", "spell 2", "spell 3", "spell 4"]'),
        tmp_path / f"out{suffix}",
    )
    assert batch(content, name=f"in.json{suffix}").returncode == 0
    first, second, third, _ = map(json.loads, unpack(batch.output.read_bytes()).splitlines())
    late = {key: second[key] for key in ("format", "line", "request")}
    rows = [first, late | {"error": "deadline: not finished within 1 s"}, third | {"text": "kept"}]
    stored = pack("".join(json.dumps(row) + "\n" for row in rows).encode())
    batch.output.write_bytes(stored[:-8] if suffix else stored)  # as a killed run leaves it
    assert (
        "2 of them from an earlier run; 0 failed" in batch(content, name=f"in.json{suffix}").stderr
    )
    texts = [json.loads(row)["text"] for row in unpack(batch.output.read_bytes()).splitlines()]
    assert texts == ["one", "two", "kept", "four"]


def test_results_belong_to_the_model_that_began_them(batch, agent_server):
    shutil.copy(ROOT / "tests/stored/results-0.2.jsonl", batch.output)
    stored = batch.output.read_bytes()
    for prompts in ("spell 1\nspell 2", "spell 1\nspell 2\nspell 3"):
        refused = batch(prompts, name="a.txt", url=agent_server.http)
        assert refused.returncode == 1 and batch.output.read_bytes() == stored
        assert "'bundled:toy'" in refused.stderr and "'bundled:agent'" in refused.stderr
    assert "2 of them from an earlier run" in batch(prompts, name="a.txt").stderr
    first, _, last = results(batch.output)
    assert (last["text"], last["fingerprint"]) == ("three", first["fingerprint"])


def test_a_run_stops_if_its_server_changes_its_model(server, agent_server, tmp_path):
    sent = []

    def send(inputs):
        sent.append(inputs)
        return send_async(first if len(sent) < 4 else second, inputs)

    (tmp_path / "in.txt").write_text("spell 1\n" * 9)
    first, second = AsyncClient(server.http), AsyncClient(agent_server.http)
    run = Batch(read_lines(tmp_path / "in.txt"), ResultFile(str(tmp_path / "out")), Options(user))
    with pytest.raises(InvalidRequest, match="model_changed: the server now has 'bundled:agent'"):
        run.run(Target(None, send), 1)
    assert [record["text"] for record in results(tmp_path / "out")] == ["one"] * 2


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
def test_one_run_at_a_time_and_a_killed_one_holds_no_lock(batch, server, tmp_path, name):
    batch.output, content = tmp_path / name, "parity 1\n" * 30
    (tmp_path / "in.txt").write_text(content)
    flags = ["-p", "algorithm=faulty", "-p", "delay=0.05"]
    files = ["--input", tmp_path / "in.txt", "--output", batch.output, "--concurrency=1"]
    with subprocess.Popen([COMMAND, "generate", "--url", server.grpc, *files, *flags]) as run:
        eventually(lambda: batch.output.exists() and batch.output.stat().st_size > 200)
        run.send_signal(signal.SIGSTOP)
        second = batch(content, *flags, name="in.txt")
        run.kill()
    assert second.returncode == 1 and "another run is writing" in second.stderr
    assert batch(content, *flags, name="in.txt").returncode == 0
    with (gzip.open if name.endswith("gz") else open)(batch.output) as file:
        assert [json.loads(row)["line"] for row in file] == list(range(1, 31))
    assert {file.name for file in tmp_path.iterdir()} == {"in.txt", name}


def test_a_key_that_may_be_data_stops_the_run_and_asks(batch):
    line = {"prompt": "spell 12", "choice": ["A", "B"], "confidence": 0.5}
    for key in ("choice", "labels", "template", "suffix"):
        asked = batch(f'"spell 1"\n{json.dumps({"prompt": "spell 12", key: "A"})}')
        assert asked.returncode == 1 and not batch.output.exists()
        assert f"line 2 has the key '{key}'" in asked.stderr and f"--extra {key}" in asked.stderr
    assert batch('"spell 1"').returncode == 0
    later = '"spell 1"\n{"prompt": "spell 2", "labels": [1], "confident": 1, "identify_model": 1}'
    assert "1 of them from an earlier run; 0 failed" in batch(later, "--extra=labels").stderr
    assert [record["text"] for record in results(batch.output)] == ["one", "two"]
    batch.output.unlink()
    meant = {"prompt": "spell 12", "n": 7, "sampling_parameters": {"choice": ["a", "b"]}}
    batch(f"{json.dumps(line)}\n{json.dumps(meant)}", "--extra=choice", "--extra=n")
    data, parameter = results(batch.output)
    assert (data["text"], data["extra"]) == ("twelve", {"choice": ["A", "B"], "confidence": 0.5})
    assert parameter["text"] in ("a", "b") and parameter["extra"] == {"n": 7}


def test_results_that_9099dee_stored_with_extra_and_gzip_still_resume(batch):
    batch.output = batch.output.with_name("results.jsonl.gz")
    shutil.copy(ROOT / "tests/stored/results-9099dee.jsonl.gz", batch.output)
    stored = gzip.decompress(batch.output.read_bytes())
    content = "id,prompt,topic\na,spell 1,x\nb,spell 2,y\nc,spell 3,z\n"
    assert "2 of them from an earlier run; 0 failed" in batch(content, name="in.csv").stderr
    before, added = gzip.decompress(batch.output.read_bytes()).partition(stored)[::2]
    assert not before and json.loads(added).items() >= {"id": "c", "text": "three"}.items()
