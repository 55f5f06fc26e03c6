#!/usr/bin/env bash
# Builds the image, and then trains and serves in it: through its entry point, and as its own user.
#
#     deploy/check-image.sh [OPTIONS OF `buildah build`]
#
# It needs buildah and jq, and no Docker engine. Within another container, set BUILDAH_ISOLATION=chroot.
set -euo pipefail
cd "$(dirname "$0")/.."
image=${IMAGE:-localhost/ps-trainer:check}

buildah build --layers --file deploy/Dockerfile --tag "$image" "$@" .
container=$(buildah from --pull-never "$image")
trap 'buildah rm "$container" > /dev/null' EXIT
# `buildah run` takes the image's user, folder and environment, but not its entry point.
mapfile -t entry_point < <(buildah inspect --type image "$image" | jq -r '.OCIv1.config.Entrypoint[]')
inside=(buildah run "$container" --)
trainer=("${inside[@]}" "${entry_point[@]}")

# A click depends on the item alone: the even ones get 80%, and the odd ones 10%.
"${inside[@]}" python - << 'END'
import random

random.seed(0)
with open("clicks.csv", "w") as file:
    print("time,user,item,click", file=file)
    for second in range(0, 4 * 3600, 2):
        user, item = random.randrange(300), random.randrange(20)
        click = int(random.random() < (0.1 if item % 2 else 0.8))
        print(f"{1704067200 + second},u{user},i{item},{click}", file=file)
END
"${trainer[@]}" partition clicks.csv --time-column time --out data
"${trainer[@]}" init data --label click | "${inside[@]}" tee job.yaml > /dev/null
"${trainer[@]}" train job.yaml output=run
"${trainer[@]}" verify run

"${inside[@]}" python - "${entry_point[@]}" << 'END'
import json, os, signal, subprocess, sys
from urllib.request import ProxyHandler, build_opener

signal.signal(signal.SIGALRM, lambda *_: sys.exit("serve has had no model for ten minutes"))
signal.alarm(600)
owner = os.stat("run/donefile.txt").st_uid
assert owner != 0, "the job ran as root"
request = {"context": {"user": "u1"}, "rows": [{"item": "i0"}, {"item": "i1"}]}
command = [*sys.argv[1:], "serve", "run", "--port", "0", "--processes", "1"]
with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
    try:
        for line in server.stdout:
            print(line, end="", flush=True)
            if "listening on" in line:
                url = line.split()[-1]
            if "serving the dump" in line:
                break
        else:
            sys.exit("serve has ended before it had a model")
        reply = json.load(build_opener(ProxyHandler({})).open(f"{url}/predict", json.dumps(request).encode(), 60))
    finally:
        server.terminate()
        print(server.stdout.read(), end="")
assert server.returncode in (0, 143), f"SIGTERM did not stop serve cleanly: its status is {server.returncode}"
assert reply["scores"][0] > 0.5 and reply["scores"][1] < 0.3, f"the model has not learned: {reply}"
print(f"The image trained and served as user {owner}: {reply}")
END
