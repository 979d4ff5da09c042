"""Pairing and shipping, over loopback."""

import asyncio
import contextlib
import json
import shutil
import socket
import threading
from pathlib import Path

import pytest

from mlxcluster.cli.inputs import pack
from mlxcluster.cluster import keys, pairing, peers
from mlxcluster.cluster.discovery.mdns import Cluster
from mlxcluster.cluster.shipping import bundle, redact, transfer
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.settings import read_yaml
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.link import READ, Link, wait_for
from mlxcluster.transport.listener import Listener
from mlxcluster.tui.picker import Picker
from tests.support import ROOT
from tests.support.disks import write

CODE = "1234-5678"


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    """A first node that tells a secret to whoever pairs. The main thread is another machine."""
    monkeypatch.setattr(keys, "home", lambda: tmp_path / str(threading.current_thread().daemon))
    guesses, accepted = pairing.Guesses(), []

    def greet(sock, address, trusted):
        with sock, contextlib.suppress(FrameError, OSError):
            link = pairing.accept(sock, address, CODE, guesses).link
            accepted.append(address)
            link.send(b"the script", 5)

    with contextlib.closing(Listener([0], greet, loopback_only=True)) as listener:
        yield ("127.0.0.1", listener.port), accepted


def join(address, code):
    with socket.create_connection(address) as sock:
        return bytes(pairing.initiate(sock, code).link.receive(99, 5)[1])


@contextlib.contextmanager
def wiretap(address, change_at=None):
    """A relay's address, and what the caller and the callee have sent through it."""
    recorded = [bytearray(), bytearray()]

    def relay(caller, *_):
        with caller, socket.create_connection(address) as callee, contextlib.suppress(OSError):
            caller.setblocking(True)
            while True:
                for i, (source, target) in enumerate([(caller, callee), (callee, caller)]):
                    if wait_for({source: READ}, 0.002):
                        if not (data := bytearray(source.recv(4096))):
                            return
                        if (
                            i
                            and change_at is not None
                            and 0 <= change_at - len(recorded[1]) < len(data)
                        ):
                            data[change_at - len(recorded[1])] ^= 1
                        recorded[i] += data
                        target.sendall(data)

    with contextlib.closing(Listener([0], relay, loopback_only=True)) as listener:
        yield ("127.0.0.1", listener.port), recorded


def test_the_code_is_typed_once_and_neither_it_nor_the_job_shows_on_the_wire(launcher):
    with pytest.raises(pairing.NeedsCode):
        join(launcher[0], None)
    with wiretap(launcher[0]) as (address, recorded):
        assert [join(address, code) for code in ("1234 5678", None)] == [b"the script"] * 2
    for secret in (b"12345678", b"the script", peers.known()[0].key.encode()):
        assert secret not in b"".join(recorded)


def test_wrong_guesses_are_limited_and_a_paired_node_still_gets_in(launcher, tmp_path):
    address, accepted = launcher
    join(address, CODE)
    (tmp_path / "False/peers.json").rename(tmp_path / "aside")
    for guess in range(pairing.GUESSES_PER_ADDRESS):
        with pytest.raises(pairing.NeedsCode, match="not the code"):
            join(address, f"0000-000{guess}")
    with pytest.raises(ClusterError, match="too many wrong codes"):
        join(address, CODE)
    assert len(accepted) == 1
    (tmp_path / "aside").rename(tmp_path / "False/peers.json")
    assert join(address, None) == b"the script"


@pytest.mark.parametrize("times_before", [0, 1], ids=["by code", "by key"])
def test_a_recorded_pairing_played_again_gets_nothing(launcher, times_before):
    for _ in range(times_before):
        join(launcher[0], CODE)
    with wiretap(launcher[0]) as (address, recorded):
        join(address, CODE)
    with socket.create_connection(launcher[0]) as player, contextlib.suppress(ConnectionError):
        player.sendall(recorded[0])
        while player.recv(4096):
            pass
    assert len(launcher[1]) == 1 + times_before


def test_a_changed_byte_anywhere_gives_an_error_and_never_other_content(launcher, monkeypatch):
    monkeypatch.setattr(pairing, "TIMEOUT_S", 0.5)
    join(launcher[0], CODE)
    with wiretap(launcher[0]) as (address, recorded):
        join(address, None)
    for place in range(3, len(recorded[1]), 17):
        with (
            wiretap(launcher[0], place) as (address, _),
            pytest.raises((ClusterError, FrameError, OSError)),
        ):
            join(address, None)


def test_peers_of_format_1_open(jobs):
    shutil.copytree(ROOT / "tests/fixtures/key-1", "home")
    assert [(peer.host, peer.key_id) for peer in peers.known()] == [("studio", "a732ea8eb9c48079")]
    jobs.mlxcluster("peers --forget jetson").finish().fails(2, "No peer is named jetson")
    jobs.mlxcluster("peers --forget STUDIO").finish().ok()
    assert peers.known() == []


@pytest.mark.parametrize("place", ["../x", "a/../../x", "/etc/x", "C:\\x", "a\\..\\..\\x", ""])
def test_no_file_is_written_outside_the_jobs_folder(jobs, place):
    with pytest.raises(ClusterError, match="outside the job's folder"):
        transfer.unpack(None, {"files": {place: ["0" * 64, 0]}}, Path("job"), print)


def test_a_file_that_differs_from_its_hash_is_refused_and_not_kept(jobs):
    Path("data").write_text("before")
    (sent := bundle.FileBundle()).add("data", Path("data"))
    listing = sent.listing()
    Path("data").write_text("after!")
    near, far = socket.socketpair()
    with near, far, pytest.raises(ClusterError, match="data changed"):
        transfer.send_file(Link(far, 0), Path("data"))
        transfer.unpack(Link(near, 0), listing, Path("job"), print)
    assert list(Path("home/cache").iterdir()) == []


def test_keys_stay_home_a_growing_log_is_no_harm_and_edited_code_is_refused(jobs, tmp_path_factory):
    peers.this_node()
    Path("lib").mkdir()
    for name, text in {
        ".gitignore": "!*.json\nbad\\",
        ".hidden.json": "",
        "log": "a",
        "lib/own.py": "",
    }.items():
        Path(name).write_text(text)
    (sent := bundle.FileBundle()).add_script("script.py", Path(jobs.script("import own")))
    sent.snapshot(tmp_path_factory.mktemp("snapshot"))
    assert sorted(sent.files) == ["work/lib/own.py", "work/log", "work/script.py"]
    assert sent.packages == {"numpy"}
    Path("log").write_text("ab")
    assert sent.files["work/log"].read_text() == "a"
    sent.check_code_is_unchanged()
    Path("lib/own.py").write_text("x = 1")
    with pytest.raises(InputError, match=r"own\.py changed"):
        sent.check_code_is_unchanged()


def test_an_evaluation_sends_the_checkpoint_and_only_the_data_that_it_uses(cli):
    cli.train("--steps 1 --backend torch").ok()
    Path("other.csv").write_text("prompt\nx")
    sent = pack({"checkpoint_dir": "run/latest/adapters", "data": "other.csv"})
    names = {Path(place).name for place in sent.files}
    assert {"manifest.json", "optimizer.safetensors", "model.safetensors", "other.csv"} <= names
    assert "posts.jsonl" not in names
    assert sent.copies["run/latest/adapters"].endswith("step-000001/adapters")
    copies = pack({"checkpoint_dir": "run", "data": "posts.jsonl"}).copies
    assert copies["posts.jsonl"] == copies[Path("posts.jsonl").resolve().as_posix()]


def test_agents_get_no_key_of_serve_and_no_password_of_an_old_checkpoint(jobs):
    words = ["serve", "--api-key", "a", "--api-key=b", "--code", "c", "-n", "2"]
    assert redact.without_keys(words) == ["serve", "-n", "2"]
    assert redact.without_keys(["run", "x.py", "--api-key", "a"])[2:] == ["--api-key", "a"]

    url = "http://me:hünter2@127.0.0.1/v1"
    write({"old/manifest.json": json.dumps({"settings": {"judge_base_url": url}})})
    write({"given.yml": "API-key:\n- a\n- b\nlr: 1e-4\nsystem_prompt: 'code: é'"})
    sent = pack({"resume_checkpoint": "old", "config": "given.yml"})
    redact.redact_files(sent, Path())
    manifest, config = sent.files.values()
    assert "//me:***@" in json.loads(manifest.read_bytes())["settings"]["judge_base_url"]
    assert read_yaml(config) == {"lr": "1e-4", "system_prompt": "code: é"}


def test_a_scripts_folder_past_the_limit_is_refused_with_the_way_out(jobs):
    with Path("weights.bin").open("wb") as file:
        file.truncate(bundle.MAX_FOLDER_BYTES + 1)
    with pytest.raises(InputError, match=r"weights\.bin.*\.mlxclusterignore"):
        bundle.FileBundle().add_script("script.py", Path(jobs.script("")))


def test_the_picker_keeps_its_place_as_clusters_appear_and_skips_a_full_one():
    full, lab, new = (
        Cluster(name, "[b]host", nodes, 3, 0, port)
        for port, (name, nodes) in enumerate([("full", 3), ("lab", 1), ("a", 1)])
    )
    nearby = [full, lab]

    async def pick():
        async with (app := Picker(nearby.copy)).run_test(size=(80, 24)) as pilot:
            await pilot.pause(0.6)
            await pilot.press("enter", "down")
            nearby.insert(0, new)
            await pilot.pause(0.6)
            await pilot.press("enter")
        return app.return_value

    assert asyncio.run(pick()) == lab
