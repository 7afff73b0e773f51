"""Real package managers, through the proxy, against stand-in servers."""

import shutil
import subprocess
import zipfile

import pytest

from pytest_lemans.bench.task import EnvironmentSettings, Image, Network
from pytest_lemans.sandboxes.docker.backend import DockerBackend
from pytest_lemans.sandboxes.local.backend import LocalBackend
from pytest_lemans.sandboxes.protocol import SandboxSpec
from tests.support.docker import test_image
from tests.support.sandboxes import output_of, tar_of
from tests.support.servers import ADDRESS, file_server, make_certificate

ALLOWED = Network("allowlist", (ADDRESS,))
ELSEWHERE = Network("allowlist", ("other.invalid",))
TRUST = dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"), "/tmp/stand-in.pem")
# Each client's probe, and a command that prints the greeting which it fetched.
CLIENTS = {
    "curl": ("curl --version", "curl -fsS $URL/greeting"),
    "git": ("git --version", "git clone -q $URL/repository.git copy && cat copy/greeting"),
    "pip": (
        "python3 -m pip --version",
        "python3 -m pip install -q --no-cache-dir --disable-pip-version-check --retries 0 --target . "
        "--index-url $URL/simple greeting && python3 -m greeting",
    ),
    "bundler": (
        "bundle --version",
        """printf 'source "%s"\\ngem "greeting"\\n' $URL >Gemfile &&
        export BUNDLE_PATH=gems BUNDLE_USER_HOME=$PWD/home &&
        bundle install --retry 0 && bundle exec ruby -e 'require "greeting"'""",
    ),
}
MAKE_REPOSITORY = """
git init -q source && cp greeting source && git -C source add . &&
git -C source -c user.name=a -c user.email=a@a.test -c commit.gpgsign=false commit -qm a &&
git clone -q --bare source repository.git && git -C repository.git update-server-info
"""
MAKE_GEMS = """
require "fileutils"
require "rubygems/package"
FileUtils.mkdir_p(%w[lib gems quick/Marshal.4.8])
File.write("lib/greeting.rb", "puts 'hello from afar'")
spec = Gem::Specification.new("greeting", "1.0") { |s| s.summary = s.author = "a"; s.files = ["lib/greeting.rb"] }
Gem::Package.build(spec, true, false, "gems/greeting-1.0.gem")
File.binwrite("quick/Marshal.4.8/greeting-1.0.gemspec.rz", Zlib.deflate(Marshal.dump(spec)))
File.binwrite("specs.4.8.gz", Zlib.gzip(Marshal.dump([["greeting", spec.version, "ruby"]])))
File.binwrite("prerelease_specs.4.8.gz", Zlib.gzip(Marshal.dump([])))
"""


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def urls(tmp_path_factory, certificate):
    site = tmp_path_factory.mktemp("site")
    (site / "greeting").write_text("hello from afar\n")
    subprocess.run(["bash", "-c", MAKE_REPOSITORY], cwd=site, check=True)
    if shutil.which("ruby"):
        subprocess.run(["ruby", "-e", MAKE_GEMS], cwd=site, check=True)
    (site / "simple/greeting").mkdir(parents=True)
    with zipfile.ZipFile(site / "simple/greeting/greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "print('hello from afar')")
        wheel.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("greeting-1.0.dist-info/RECORD", "")
    with file_server(site) as plain, file_server(site, certificate) as secure:
        yield {"http": f"http://{ADDRESS}:{plain}", "https": f"https://{ADDRESS}:{secure}"}


@pytest.fixture(scope="module", params=["local", "docker"])
def sandbox(request, certificate):
    image = Image("", reference=test_image("full")) if request.param == "docker" else None
    environment = EnvironmentSettings(request.param, image=image, workdir="/app", network=ALLOWED)
    started = (DockerBackend if image else LocalBackend)().start(SandboxSpec(environment, policies=(ELSEWHERE,)))
    try:
        started.upload(tar_of((certificate.name, certificate.read_bytes(), {})), "/tmp")
        yield started
    finally:
        started.stop()


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_fetches_from_an_allowed_host_and_fails_on_a_refused_one(sandbox, urls, client):
    probe, fetch = CLIENTS[client]
    if sandbox.exec(probe).exit_code != 0 or (client == "bundler" and not shutil.which("ruby")):
        pytest.skip(f"{client} is not installed")
    command = f"cd $(mktemp -d) && {fetch}"
    sandbox.switch_network(ALLOWED)
    for url in urls.values():
        assert output_of(sandbox, command, env={"URL": url, **TRUST}, timeout=180).endswith("hello from afar\n")
    sandbox.switch_network(ELSEWHERE)
    refused = sandbox.exec(command, env={"URL": urls["https"], **TRUST}, timeout=180)
    assert refused.exit_code != 0
    assert not refused.timed_out
    assert ADDRESS in sandbox.refused_hosts()


def test_a_tasks_own_server_is_reached_directly(sandbox):
    sandbox.switch_network(ELSEWHERE)
    script = """
    cd $(mktemp -d); echo mine >page; python3 -m http.server -b 127.0.0.1 8123 &>/dev/null &
    until (: </dev/tcp/127.0.0.1/8123) 2>/dev/null; do sleep 0.05; done
    for host in localhost 127.0.0.1 0.0.0.0; do curl -fsS http://$host:8123/page; done; kill $!
    """
    assert output_of(sandbox, script) == "mine\n" * 3
