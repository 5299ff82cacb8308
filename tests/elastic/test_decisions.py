"""What a launch decides without starting a rank: its flags, its hosts, its timer and its costs."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from parallel import SoloGroup
from ringdance.config.settings import Stopping
from ringdance.elastic.attempt import Ending
from ringdance.elastic.checkpoint_outline import Position
from ringdance.elastic.cluster import Cluster, fill
from ringdance.elastic.gathering import Gathering, NotYet, RankCounts
from ringdance.elastic.host_lists import read_hostfile
from ringdance.elastic.hosts import Launch
from ringdance.elastic.job import plan_job
from ringdance.elastic.mirror import Mirror
from ringdance.elastic.restart_log import RestartLog
from ringdance.elastic.retrying import NotRetried, Retrying
from ringdance.runs.restarts import read_restarts
from ringdance.runtime.save_timer import SaveTimer
from ringdance.runtime.stop import StopController
from tests.support.launch import wait_until
from utils import RunError


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("-np 2 -- data --epoch 3", "Did you mean --epochs"),
        ("-np 2 -- data --min-np 1", "goes before that command's --"),
        ("-np 2 -- python main_horovod.py data", "needs no python"),
        ("-np 2 -- data --overwrite", "delete that folder on all hosts"),
        ("-np 2 -- data --resume", "--resume RUN or --out RUN"),
        ("-np 2 -- data --resume run/previous.pt --out run", "choose a new --out"),
        ("-np 2 -- data -e", "--evaluate does not suit"),
        ("-np 2 --min-np 3 -- data", "not between --min-np 3 and --max-np 2"),
        ("-np 4 -H localhost:2 -- data", "slots add up to 2"),
        ("-np 2 -H localhost -- data", "--slots-per-host"),
        ("-np 2 -H localhost:2,localhost:1 -- data", "localhost twice"),
        ("-np 2 -H me@localhost:2 -- data", "~/.ssh/config"),
        ("-np 2 -i missing -- data", "Check the path of -i"),
        ("-np 2 --dataset demo -a lenet", "flags after --"),
        ("-np 2 --hostfile missing -- data", "Check the path of --hostfile"),
        ("-np 2 --host-discovery-script ./missing.sh -- data", "has failed"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(tool, words, phrase):
    tool("launch", words).refused(phrase)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "least", "named"),
    [
        ("--use-adasum", 2, "--use-adasum"),
        ("--capture-graphs --use-adasum", 2, "--use-adasum and --capture-graphs"),
        ("--enable-model-parallel --model-parallel-size 2", 2, "--model-parallel-size"),
        ("--strategy gossip --topology ring", 2, "--topology"),
        ("--strategy gossip --topology base2", 2, None),
        ("--use-adasum", 4, None),
        ("--recipe imagenet-gossip", 2, "--topology"),
        ("--recipe imagenet-gossip --strategy allreduce", 2, None),
        ("--enable-model-parallel --model-parallel-size 1", 2, None),
    ],
)
def test_flags_that_need_certain_ranks_are_named_at_the_start(capsys, flags, least, named):
    plan_job(["data", *flags.split()], [], RankCounts(4, least, 4))
    said = capsys.readouterr().err
    assert (
        f"{named} may not run on every number of ranks from 2 to 4" in said if named else not said
    )


def test_graphs_suit_more_ranks_than_planned(capsys):
    plan_job(["data", "--capture-graphs"], [], RankCounts(4, 4, 8))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_as_editors_save_it(encoding):
    text = "# our rack\r\nnode-1 slots=4 max_slots=8\r\n\r\n  10.0.0.2:2  # old\r\nnode3\r\n"
    Path("hosts").write_bytes(text.encode(encoding))
    slots = read_hostfile(Path("hosts"), default_slots=8)
    assert slots == {"node-1": 4, "10.0.0.2": 2, "node3": 8}
    assert fill(slots, 5) == {"node-1": 4, "10.0.0.2": 1}


def test_saves_come_as_often_as_their_cost_allows():
    timer = SaveTimer(Stopping(checkpoint_overhead=0.05), now=0)
    assert [timer.take_due(now, 0) for now in (1, 2, 50)] == [False, True, False]
    timer.note_pause(0.2)
    assert [timer.take_due(now, 0.8) for now in (21, 22.1)] == [False, True]
    timer.note_pause(100)  # --checkpoint-minutes still holds.
    assert [timer.take_due(now, 0) for now in (620, 623)] == [False, True]


def test_the_time_lost_runs_from_the_saved_step_to_the_next_one_taken(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("time.monotonic", lambda: clock.now)
    Path("last.pt").touch()
    log = RestartLog(Path())
    events = [(0, log.begin, 0, 3), *((10 + n, log.note_step, n) for n in range(1, 9))]
    events += [(20, log.end, "killed"), (22, log.begin, 5, 2), (25, log.note_step, 0)]
    events += [(27, log.end, "lost"), (28, log.begin, 5, 1), (36, log.note_step, 6)]
    for clock.now, method, *arguments in events:
        method(*arguments)
    keys = ("cause", "step", "ranks", "steps_lost", "seconds_lost")
    found = [tuple(restart[key] for key in keys) for restart in read_restarts(Path())]
    assert found == [("killed", 5, 2, 3, 12), ("lost", 5, 1, 0, 9)]
    for damaged in ("[", "[]", '{"restarts": 3}', '{"restarts": [3, {"cause": "x"}]}'):
        Path("restarts.json").write_text(damaged)
        assert read_restarts(Path()) == []


class Named:
    def __init__(self, name):
        self.name = name


def test_a_host_that_keeps_failing_is_left_out_and_an_error_in_one_place_ends_the_launch():
    a, b = hosts = [Named("a"), Named("b")]
    left_out = []
    cluster = SimpleNamespace(
        set_aside=lambda h: left_out.append(h) or 60, usable=lambda **_: hosts
    )
    stepping, silent = (
        SimpleNamespace(team=hosts, first_rank=SimpleNamespace(step=step)) for step in (5, 0)
    )
    retrying = Retrying(cluster, most_restarts=9, again="it")
    for host in (a, b, b):
        retrying.allow(stepping, Ending("lost", "killed", host), None)
    assert left_out == [b]
    for _ in range(3):  # As when the hosts answer the launch, but not one another.
        retrying.allow(silent, Ending("stall", "no connection"), None)
    assert left_out == [b, b, a]
    for step in (3, 7, 7):
        retrying.allow(stepping, Ending("error", "boom"), Position(step, 0, "run"))
    with pytest.raises(RunError, match="3 times from the same checkpoint"):
        retrying.allow(stepping, Ending("error", "boom"), Position(7, 0, "run"))
    with pytest.raises(RunError, match="--max-restarts 9 is used up"):
        retrying.allow(stepping, Ending("lost", "killed"), None)


def test_a_mistake_is_retried_only_without_a_host_that_has_just_joined():
    a, b, left_out = Named("a"), Named("b"), []
    cluster = SimpleNamespace(set_aside=lambda host: left_out.append(host) or 60)
    retrying = Retrying(cluster, most_restarts=0, again="it")  # It costs none of them.
    mistake = Ending("mistake", "no GPU")

    def attempt(step, sessions):
        rank = SimpleNamespace(step=step)
        return SimpleNamespace(team=sessions, sessions=sessions, first_rank=rank)

    with pytest.raises(NotRetried):
        retrying.allow(attempt(0, {a: "first", b: "first"}), mistake, None)
    retrying.note(attempt(5, {a: "first", b: "first"}))
    retrying.allow(attempt(0, {a: "first", b: "after a reboot"}), mistake, None)
    assert left_out == [b]
    with pytest.raises(NotRetried):
        retrying.allow(attempt(0, {a: "first"}), mistake, None)


class HostWithAHungDisk(Named):
    session, is_local = "up", False

    def start_agent(self, *_, **streams):
        return subprocess.Popen(["sleep", "600"], **streams)


def test_a_hung_disk_neither_holds_the_launch_nor_makes_it_grow(tmp_path):
    order = Launch("test", tmp_path / "run", [], host_timeout=30)
    with Cluster(order, lambda: {"localhost": 1}, False, (60, 60)) as cluster:
        wait_until(lambda: all(host.session for host in cluster.everyone))
        (sound,), hung = cluster.listed, HostWithAHungDisk("hung")
        hung.session, hung.problem = sound.session, None
        cluster.listed[hung], cluster._hosts["hung"] = 1, hung
        mirror = Mirror(cluster, wait_until, most_seconds=5)
        team, _ = Gathering(cluster, mirror, RankCounts(2, 1, 2), "run").gather()
        assert team == cluster.usable() == {sound: 1}
        assert "took over 5 s" in hung.problem
        del cluster._hosts["hung"]


def test_two_silent_hosts_may_have_the_run(tmp_path, capsys):
    order = Launch("test", tmp_path / "run", [], host_timeout=30)
    with Cluster(order, lambda: {"localhost": 2}, False, (60, 60)) as cluster:
        wait_until(lambda: all(host.session for host in cluster.everyone))
        for host in map(Named, "ab"):
            host.session, host.problem, cluster.listed[host] = None, "no route", 1
        mirror = Mirror(cluster, wait_until, most_seconds=60)
        with pytest.raises(NotYet, match="may have the newest checkpoint"):
            Gathering(cluster, mirror, RankCounts(4, 1, 4), "run").gather()
        team, _ = Gathering(cluster, mirror, RankCounts(2, 1, 4), "run").gather()
        assert sum(team.values()) == 2
        assert "no checkpoint could be looked for on a" in capsys.readouterr().err


def test_one_slow_step_does_not_end_a_run_whose_votes_take_long(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("time.monotonic", lambda: clock.now)
    monkeypatch.setattr("ringdance.runtime.stop.HEARTBEAT.began", 0)
    stop = StopController(Stopping(time_limit="1000s"), SoloGroup(), lead_steps=100)
    for step in range(1, 1000):
        clock.now += 60 if step in (1, 3) else 1
        stop.after_step(step)
        if stop.cause:
            break
    assert 940 < clock.now <= 950  # The margin is 50 s.
