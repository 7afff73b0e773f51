from dataclasses import replace

import pytest

from pytest_lemans.bench.task import EnvironmentSettings, Image
from pytest_lemans.errors import UnsupportedError
from pytest_lemans.sandboxes.daytona.backend import DaytonaBackend
from pytest_lemans.sandboxes.dockerfile import parse_dockerfile, refuse_startup, stated_settings
from pytest_lemans.sandboxes.local.backend import LocalBackend
from pytest_lemans.sandboxes.protocol import SandboxSpec


def image_of(folder, text):
    (folder / "Dockerfile").write_bytes(text.encode())
    return Image("digest", dockerfile=folder / "Dockerfile")


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ('\ufeffFROM a\r\nworkdir "/srv"\r\nWORKDIR app\r\nUSER me:us\r\n', {"WORKDIR": "/srv/app", "USER": "me:us"}),
        ("FROM a AS build\nUSER me\nENTRYPOINT x\nFROM b\n", {}),
        ("FROM --platform=x a AS Base\nUSER me\nFROM b\nUSER other\nFROM base\n", {"USER": "me"}),
        ("FROM a\nWORKDIR below\nUSER $NAME\n", {}),
        ("FROM a\nWORKDIR /srv\nWORKDIR $HOME\nWORKDIR app\n", {}),
        ("FROM a\nENTRYPOINT x\nENTRYPOINT [ ]\nHEALTHCHECK none\nRUN <<END\nUSER me\nEND\n", {}),
    ],
)
def test_only_what_the_last_stage_settles_is_known(tmp_path, text, settings):
    assert stated_settings(image_of(tmp_path, text)) == settings


@pytest.mark.parametrize(
    ("backend", "keyword"),
    [(LocalBackend, "ENTRYPOINT"), (LocalBackend, "HEALTHCHECK"), (DaytonaBackend, "HEALTHCHECK")],
)
def test_a_backend_refuses_a_task_that_needs_what_it_does_not_start(tmp_path, backend, keyword):
    environment = EnvironmentSettings("any", image_of(tmp_path, f"FROM a\n{keyword} CMD serve\n"))
    refuse_startup(environment, "any", keyword)
    with pytest.raises(UnsupportedError, match=f"does not run the {keyword}"):
        backend().check(SandboxSpec(replace(environment, runs_entrypoint=True)))


@pytest.mark.parametrize(
    ("text", "needs_buildkit", "images"),
    [
        ("FROM a AS one\nRUN pip install --quiet x\nFROM one\nCOPY --from=0 --chown=1 a b", False, ["a"]),
        ("# syntax=front:1\r\nFROM scratch\r\n", True, ["front:1"]),
        ("FROM a\n# syntax=too-late\n", False, ["a"]),
        ('ARG V="3"\nfrom --platform=$BUILDPLATFORM a:${V}\nFROM $UNSET', True, ["a:3"]),
        ("FROM a\nRUN \\\n  --mount=from=b,target=/b true", True, ["a", "b"]),
        ("FROM a\nCOPY --link x y", True, ["a"]),
        ("FROM a\nRUN python <<END\nfrom os import path\nEND\nFROM b", True, ["a", "b"]),
        ("FROM a\nCOPY <<'end-1' <<-TWO /\n  end-1\nFROM users\nend-1\nfrom x\n\tTWO\nFROM b", True, ["a", "b"]),
        ("FROM a\nRUN psql << SQL\nSELECT 1\nFROM users;\nSQL\n", True, ["a"]),
        ('FROM a\nRUN python -c "\\\nfrom os import path"\nRUN tool --from=x # --from=y\n', False, ["a"]),
        ('FROM a\nRUN echo "say <<END" $((1 << n))\nFROM b\nEND', False, ["a", "b"]),
        ("# escape=`\nFROM a\nRUN echo `\nfrom b\nRUN dir c:\\\nFROM d", False, ["a", "d"]),
    ],
)
def test_what_a_build_needs(text, needs_buildkit, images):
    found = parse_dockerfile(text)
    assert (found.needs_buildkit, found.images) == (needs_buildkit, images)
