"""Images for the tests, made from Debian's packages so that no registry is needed. `bin/test-images` builds them all.

An image is named after its recipe, so it is built once on a machine and again only when the recipe changes.
"""

import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

SUITE = "bookworm"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
BOOTSTRAP_OPTIONS = (
    "--variant=essential",
    "--dpkgopt=force-unsafe-io",
    *(f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in ("doc", "info", "locale", "man")),
)
PACKAGES = {
    "plain": "git",
    "full": "git,python3,python3-pip,curl,ruby,ruby-minitest,bundler,procps,postgresql",
}
CHANGES_TO_PLAIN = {
    "nonroot": (
        "RUN echo tester:x:1000:1000::/home/tester:/bin/bash >>/etc/passwd && echo tester:x:1000: >>/etc/group"
        " && install -d -o tester -g tester /home/tester /home/tester/project\n"
        "USER tester\n"
        "WORKDIR /home/tester/project\n"
    ),
    "no-git": "RUN rm /usr/bin/git\n",
    "no-bash": "RUN rm /usr/bin/bash\n",
}
KINDS = (*PACKAGES, *CHANGES_TO_PLAIN)


class Unavailable(Exception):
    pass


def image_name(kind):
    if kind in PACKAGES:
        recipe = (SUITE, BOOTSTRAP_OPTIONS, PACKAGES[kind])
    else:
        recipe = (image_name("plain"), CHANGES_TO_PLAIN[kind])
    return f"lemans-test-{kind}:{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"


def test_image(kind):
    """The name of a local image. Where it cannot be had the test is skipped, or fails if CI is set."""
    for needed in (kind, "full"):
        if problem := obstacle(needed):
            if os.environ.get("CI", "").lower() in ("true", "1"):
                pytest.fail(problem, pytrace=False)
            pytest.skip(problem)
    os.environ["LEMANS_RELAY_IMAGE"] = image_name("full")
    return image_name(kind)


test_image.__test__ = False


def base_on_test_image(bench):
    """Make a copy of the example bench build with no network: from "full"."""
    dockerfile = Path(bench, "environment", "Dockerfile")
    dockerfile.write_text(re.sub(r"(?m)^FROM .*", f"FROM {test_image('full')}", dockerfile.read_text()))


@functools.cache
def obstacle(kind):
    try:
        provide(kind)
    except Unavailable as error:
        return f"no Docker image to test with: {error}"
    return None


def provide(kind):
    name = image_name(kind)
    if run("docker", "images", "--quiet", name):
        return
    with open(Path(tempfile.gettempdir(), f"lemans-test-{kind}-{os.getuid()}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if run("docker", "images", "--quiet", name):
            return
        if kind in PACKAGES:
            bootstrap(name, PACKAGES[kind])
        else:
            provide("plain")
            run("docker", "build", "--tag", name, "-", feed=f"FROM {image_name('plain')}\n{CHANGES_TO_PLAIN[kind]}")


def bootstrap(name, packages):
    # Ubuntu does not trust Debian's keys unless it is told to.
    trust = [f"--keyring={KEYRING}"] if KEYRING.exists() else []
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/root.tar"
        run("mmdebstrap", *BOOTSTRAP_OPTIONS, *trust, f"--include={packages}", SUITE, archive)
        run("docker", "import", "--change", 'CMD ["/bin/sh"]', archive, name)


def run(program, *arguments, feed=""):
    if not shutil.which(program):
        raise Unavailable(f"{program} is not installed")
    done = subprocess.run([program, *arguments], input=feed, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Unavailable(f"{program} failed: {done.stderr.strip()[-600:]}")
    return done.stdout.strip()


def main(kinds):
    if unknown := set(kinds) - set(KINDS):
        sys.exit(f"test-images: no image is called {', '.join(sorted(unknown))}. There are: {', '.join(KINDS)}")
    for kind in kinds or KINDS:
        if problem := obstacle(kind):
            sys.exit(f"test-images: {problem}")
        print(image_name(kind), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
