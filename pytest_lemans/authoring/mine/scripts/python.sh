export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1
# There is no history to take a version from.
export SETUPTOOLS_SCM_PRETEND_VERSION=1.0 PDM_BUILD_SCM_VERSION=1.0 PBR_VERSION=1.0 POETRY_DYNAMIC_VERSIONING_BYPASS=1.0

resolve() {
    python3 -m venv "$ENVIRONMENT" && hash -r
    local pip=(python -m pip install --quiet --no-compile)
    if "${pip[@]}" -c "$CONTEXT/constraints.txt" -e . -r "$CONTEXT/wanted.txt"; then
        touch "$CONTEXT/installable"
    else
        # A pin may be too old for this Python, and a tool that the tests can do without may be gone.
        if "${pip[@]}" -e .; then touch "$CONTEXT/installable"; fi
        "${pip[@]}" -r "$CONTEXT/wanted.txt" || while read -r wanted; do
            "${pip[@]}" "$wanted" || "${pip[@]}" "${wanted%%[<>=~!]*}" || true
        done <"$CONTEXT/wanted.txt"
    fi
    python -m pytest --version
    python -m pip freeze --exclude-editable >"$CONTEXT/requirements.txt"
    rm "$CONTEXT"/{wanted,constraints}.txt
}

install() {
    python3 -m venv "$ENVIRONMENT" && hash -r
    python -m pip install --quiet --no-deps -r "$CONTEXT/requirements.txt"
    trap forget_the_project EXIT
    local packages file
    packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    printf '%s\n' "$WORKDIR/src" "$WORKDIR" >"$packages/workdir.pth"
    [[ -e $CONTEXT/installable ]] || return 0
    find . -type f | sort >"$CONTEXT/before"
    python -m pip install --quiet --no-deps -e .
    find . -type f | sort | comm -13 "$CONTEXT/before" - | { grep 'version[^/]*\.py$' || true; } | while read -r file; do
        cp --parents "$file" "$ENVIRONMENT/generated"
    done
}

# Last of all, since `--setup 'pip install .'` leaves a copy of the code, with the fix of every earlier commit.
forget_the_project() {
    python -I - "$WORKDIR" <<'END'
import contextlib, importlib.metadata, json, os, sys

for package in list(importlib.metadata.distributions()):
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if "dir_info" in origin and f"{origin['url']}/".startswith(f"file://{sys.argv[1]}/"):
        for file in package.files:
            path = file.locate()
            if file.name == "METADATA":
                # A project's description tells of features that a task may ask for.
                path.write_bytes(path.read_bytes().partition(b"\n\n")[0] + b"\n")
            elif file.suffix in (".py", ".pyc", ".pyi") and not origin["dir_info"].get("editable"):
                path.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    os.removedirs(path.parent)
END
}
