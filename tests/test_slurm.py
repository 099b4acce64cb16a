"""A sweep on a real one-node Slurm, which the test starts on loopback. It needs root, and Debian's packages
slurmctld, slurmd, slurm-client and munge."""

import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from stored import assert_same_run
from test_studies import ONLINE, wait_until, written

import reverie

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(not (shutil.which("slurmctld") and shutil.which("slurmd")), reason="needs Slurm's daemons"),
]
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1,requeue_delay=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=30
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def cluster(monkeypatch):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (home := Path(folder)).chmod(0o755)
        text = CONFIG.format(home=home, host=socket.gethostname().partition(".")[0], ports=(free_port(), free_port()))
        (home / "slurm.conf").write_text(text)
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
        subprocess.run(["mungekey", "--create", f"--keyfile={home}/munge.key"], check=True)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        for command in (
            ["munged", "-F", "--force", f"--socket={home}/munge.socket", *files],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
            wait_until((home / "munge.socket").exists)
        wait_until(lambda: output("sinfo", "--noheader", "--partition=low", "--format=%t") == "idle")
        yield
        subprocess.run(["scancel", f"--user={os.getuid()}"], check=True)


def test_a_job_that_is_preempted_or_out_of_time_is_requeued_and_resumes(cluster, tmp_path):
    text = ONLINE.replace(', { env = "tasks:Fragile", name = "fragile" }', "").replace("[3, 4]", "[3]")
    text = text.replace("150", "10000").replace("checkpoint_seconds = 0.1", "checkpoint_seconds = 1000")
    study, run = written(tmp_path, text), tmp_path / "out/runs/CartPole-v1/default/seed=3"

    def logged():
        return (run / "metrics.jsonl").stat().st_size if (run / "metrics.jsonl").exists() else 0

    def saved():
        return (run / "checkpoint.npz").stat().st_mtime_ns

    with ThreadPoolExecutor(1) as threads:
        sweep = threads.submit(reverie.sweep, study, out=tmp_path / "out", slurm=True)
        preempt = ["sbatch", "--partition=high", "--output=/dev/null", "--wrap=sleep 1"]
        for interruption in (preempt, ["scancel", "--signal=USR2", "--name=reverie"]):
            so_far = logged()
            wait_until(lambda so_far=so_far: logged() > so_far + 500 or sweep.done(), 400)
            before = saved()
            subprocess.run(interruption, check=True)
            wait_until(lambda: output("squeue", "--noheader", "--name=reverie", "--format=%T") == "PENDING")
            wait_until(lambda before=before: saved() > before, 5)
            assert not (run / "result.json").exists()
            subprocess.run(["scontrol", "update", "StartTime=now", "Name=reverie"], check=False)
        finished = sweep.result(600)
    here = reverie.sweep(study, out=tmp_path / "here", cores=len(os.sched_getaffinity(0)))
    assert finished.table.equals(here.table)
    assert_same_run(*(reverie.load_run(done.folder.run(done.cells[0])) for done in (finished, here)))
