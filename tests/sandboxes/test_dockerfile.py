from dataclasses import replace

import pytest

from pytest_lemans.bench.task import EnvironmentSettings, Image
from pytest_lemans.errors import UnsupportedError
from pytest_lemans.sandboxes.daytona.backend import DaytonaBackend
from pytest_lemans.sandboxes.dockerfile import refuse_startup, stated_settings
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


@pytest.mark.parametrize("backend", [LocalBackend, DaytonaBackend])
@pytest.mark.parametrize("keyword", ["ENTRYPOINT", "HEALTHCHECK"])
def test_a_backend_that_starts_nothing_of_an_image_refuses_a_task_that_needs_it(tmp_path, backend, keyword):
    environment = EnvironmentSettings("any", image_of(tmp_path, f"FROM a\n{keyword} CMD serve\n"))
    refuse_startup(environment, "any")
    with pytest.raises(UnsupportedError, match=f"does not run the {keyword}"):
        backend().check(SandboxSpec(replace(environment, runs_entrypoint=True)))
