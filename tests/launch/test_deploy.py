"""The files of deploy/: run where that is possible, and otherwise checked against schemas and each other."""

import configparser
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from ps_trainer.config import load, parse_overrides
from ps_trainer.errors import UserError
from tests.launch.stage import ACTOR, BIN, SHORT_TIMEOUT, TRUSTED, needs_mpirun
from tests.waiting import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
MANIFESTS = {
    (manifest["kind"], manifest["metadata"]["name"]): manifest
    for path in sorted(DEPLOY.glob("kubernetes/*.yaml"))
    for manifest in yaml.safe_load_all(path.read_text())
}


def pod(name):
    return MANIFESTS["StatefulSet", name]["spec"]["template"]


@pytest.mark.parametrize("key", MANIFESTS, ids="/".join)
def test_each_manifest_fits_its_schema(key):
    import kubernetes_validate

    kubernetes_validate.validate(MANIFESTS[key], "1.32", strict=True)


def test_the_manifests_agree_with_the_config_that_they_carry(tmp_path):
    (tmp_path / "job.yaml").write_text(MANIFESTS["ConfigMap", "ps-trainer"]["data"]["job.yaml"])
    lead, ranks = (pod(name)["spec"]["containers"][0] for name in ("ps-trainer-lead", "ps-trainer-ranks"))
    config = load(tmp_path / "job.yaml", parse_overrides(lead["args"][2:]))
    others = MANIFESTS["StatefulSet", "ps-trainer-ranks"]["spec"]
    assert (config.cluster.rank, others["ordinals"]["start"]) == (0, 1)
    assert config.cluster.world_size == 1 + others["replicas"]
    assert ranks["args"][2:] == [f"cluster.rank=$({ranks['env'][0]['name']})"]

    host, _ = config.cluster.address.split(":")
    assert MANIFESTS["Service", host]["spec"]["selector"] == pod("ps-trainer-lead")["metadata"]["labels"]
    assert lead["ports"] == [{"name": "monitor", "containerPort": config.monitor.port}]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert lead[probe]["httpGet"] == {"path": "/healthz", "port": "monitor"}


@pytest.mark.parametrize("name", ["ps-trainer-lead", "ps-trainer-ranks"])
def test_every_pod_is_fenced_and_runs_as_the_images_user(name):
    policy = MANIFESTS["NetworkPolicy", "ps-trainer"]["spec"]
    assert policy["podSelector"]["matchLabels"].items() <= pod(name)["metadata"]["labels"].items()
    open_on_all_ports = [rule["from"] for rule in policy["ingress"] if "ports" not in rule]
    assert open_on_all_ports == [[{"podSelector": policy["podSelector"]}]]
    user = pod(name)["spec"]["securityContext"]["runAsUser"]
    assert user != 0 and f"\nUSER {user}\n" in (DEPLOY / "Dockerfile").read_text()


@pytest.mark.parametrize("name", ["ps-trainer-lead", "ps-trainer-ranks"])
def test_every_pod_finds_the_secret_that_the_comment_makes(name):
    cluster = yaml.safe_load(MANIFESTS["ConfigMap", "ps-trainer"]["data"]["job.yaml"])["cluster"]
    path, spec = Path(cluster["secret_file"]), pod(name)["spec"]
    (mount,) = (
        each for each in spec["containers"][0]["volumeMounts"] if each["mountPath"] == str(path.parent)
    )
    (secret,) = (each["secret"] for each in spec["volumes"] if each["name"] == mount["name"])
    command = f"create secret generic {secret['secretName']} --from-file={path.name}="
    assert command in (DEPLOY / "kubernetes/config.yaml").read_text()
    assert secret["defaultMode"] == 0o440 and spec["securityContext"]["fsGroup"]


def test_the_image_gets_every_package_and_the_extras_that_a_deployment_may_need():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    copied = {line[1:] for line in (DEPLOY.parent / ".dockerignore").read_text().split() if line[0] == "!"}
    packages = {name.rstrip("*") for name in project["tool"]["setuptools"]["packages"]["find"]["include"]}
    assert copied == packages | {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    extras = (DEPLOY / "Dockerfile").read_text().partition('ARG EXTRAS="')[2].partition('"')[0].split()
    assert set(extras) == set(project["project"]["optional-dependencies"]) - {
        "bench",
        "demo",
        "mpich",
        "test",
    }


def test_the_manifests_run_the_image_that_the_dockerfile_builds_with_torch_for_the_cpu():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    version = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]["version"]
    images = {pod(name)["spec"]["containers"][0]["image"] for name in ("ps-trainer-lead", "ps-trainer-ranks")}
    assert images == {f"ps-trainer:{version}"} and f" -t ps-trainer:{version} ." in dockerfile
    assert "--torch-backend=$TORCH" in dockerfile and "\nARG TORCH=cpu\n" in dockerfile


def test_the_unit_restarts_a_failed_or_stopped_job_but_not_a_wrong_one():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "ps-trainer.service")
    assert unit["Service"]["Restart"] == "on-failure"
    assert unit["Service"].getint("RestartForceExitStatus") == 143
    assert unit["Service"].getint("RestartPreventExitStatus") == UserError.exit_status


def test_the_batch_script_parses():
    subprocess.run(["bash", "-n", DEPLOY / "train.sbatch"], check=True)


def path_with(stage, mpirun, trainer=""):
    """A PATH with these two scripts, and a `sleep` that does not."""
    programs = stage.folder / "bin"
    programs.mkdir()
    for name, script in {"mpirun": mpirun, "sleep": "", "ps-trainer": trainer}.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    return f"{programs}:/usr/bin:/bin"


def start_script(stage, launch, probe=""):
    """Runs mpirun.sh with a stand-in for mpirun, which notes the hosts and the arguments of each launch."""
    note = 'hosts=$(cat "$2"); shift 2; echo $hosts "$*" >> launches'
    path = path_with(stage, f"case $1 in --version) ;; -host) {probe};; *) {note}; {launch};; esac")
    return stage.start(DEPLOY / "mpirun.sh", DEPLOY / "hostfile", "job.yaml", "seed=1", PATH=path)


@pytest.mark.parametrize(("status", "launches"), [(0, 1), (2, 1), (1, 4)])
def test_the_mpirun_script_launches_only_a_failed_job_again(stage, status, launches):
    assert stage.outcome(start_script(stage, f"exit {status}"))[0] == status
    expected = f"node1 node2 node2 node3 node3 -n 5 {stage.folder}/bin/ps-trainer train job.yaml seed=1\n"
    assert (stage.folder / "launches").read_text() == expected * launches


OPEN_MPI = """
[ "$1" = --version ] && exec echo 'mpirun (Open MPI) 5.0.11'
echo "$@" > arguments
while [ "$1" != -n ]; do [ "$1" = -x ] && passed="$passed $2=$(printenv "$2")"; shift; done
shift 2
exec env -i $passed "$@"
"""


def test_the_mpirun_script_has_open_mpi_pass_on_the_configs_variables_by_name_and_no_others(stage):
    (stage.folder / "base.yaml").write_text("storage_options:\n  key: ${S3_KEY}\n  secret: $${ESCAPED}\n")
    stage.config.write_text("extends: base.yaml  # ${IN_A_COMMENT}\ndata: {path: ['${ONLY_ON_HOSTS}/%H']}\n")
    values = {name: f"value-of-{name}" for name in ("S3_KEY", "RUNS", "ESCAPED", "IN_A_COMMENT", "OTHER")}
    path = path_with(stage, OPEN_MPI, f'[ $1 = check ] && exec {BIN}/ps-trainer "$@"; /usr/bin/env > seen')
    command = DEPLOY / "mpirun.sh", DEPLOY / "hostfile", "job.yaml", "output=${RUNS}/ctr"
    assert stage.outcome(stage.start(*command, PATH=path, **values)) == (0, "")
    seen = [line for line in (stage.folder / "seen").read_text().split() if "value-of" in line]
    assert sorted(seen) == ["RUNS=value-of-RUNS", "S3_KEY=value-of-S3_KEY"]
    arguments = (stage.folder / "arguments").read_text()
    assert "value-of" not in arguments and "ONLY_ON_HOSTS" not in arguments


def test_under_open_mpi_a_missing_variable_is_reported_with_the_option_that_passes_it(stage, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(UserError, match=r"NEVER_SET is not set on .* give mpirun the option -x NEVER_SET"):
        load(stage.config, {"storage_options.key": "${NEVER_SET}"})


def test_the_mpirun_script_waits_for_hosts_without_which_too_few_ranks_are_left(stage):
    launch = "case $(wc -l < launches) in 1) exit 1;; 7) exit 0;; *) exit 2;; esac"
    assert stage.outcome(start_script(stage, launch, "[ $2 = node1 -o $(wc -l < launches) = 6 ]"))[0] == 0
    sizes = [line.split(" -n ")[1][0] for line in (stage.folder / "launches").read_text().splitlines()]
    assert "".join(sizes) == "5111115"


@needs_mpirun
def test_the_mpirun_script_launches_again_without_a_host_that_drops_off_the_network(stage, network):
    (hostfile := stage.folder / "hostfile").write_text("a\nb\nc\n")
    mpirun = shlex.join(map(str, [BIN / "mpirun", *network.mpirun_options]))
    path = path_with(stage, f'exec {mpirun} "$@"', f'shift; exec {shlex.join(ACTOR)} "$@"')
    command = *network.on("switch"), DEPLOY / "mpirun.sh", hostfile, stage.config, SHORT_TIMEOUT, TRUSTED
    script = stage.start(*command, PATH=path, PROBE_SECONDS="2")
    stage.generation(1)
    network.run("switch", "ip link set to-b down")
    wait_until(lambda: len(stage.events("joined", generation=1)) == 5)
    assert sorted(each["host"] for each in stage.events("born")[3:]) == ["a", "c"]
    stage.cue("server-0", "finish")
    status, console = stage.outcome(script)
    assert status == 0 and "b does not answer, and is left out" in console


def test_the_mpirun_script_passes_sigterm_on_and_waits(stage):
    nap = f"{shutil.which('sleep')} 0.05"
    script = start_script(stage, f"trap '{nap}; touch saved; exit 1' TERM; touch up; while :; do {nap}; done")
    wait_until((stage.folder / "up").exists)
    script.terminate()
    assert stage.outcome(script) == (143, "")
    assert (stage.folder / "saved").exists()
