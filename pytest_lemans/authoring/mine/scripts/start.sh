# Installs what the tests need into /environment. The Dockerfile runs it, and so does the `local` backend, once.
# Nothing that is made from the project's own code may stay there: it could be of a later commit than a task's.
set -euo pipefail
CONTEXT=$PWD
ENVIRONMENT=${ENVIRONMENT:-/environment}
export PATH=$ENVIRONMENT/bin:$PATH
mkdir -p "$ENVIRONMENT"/{bin,generated} "$WORKDIR"
cd "$WORKDIR"
tar -xzf "$CONTEXT/source.tar.gz" --no-same-owner
# These do not read the system's certificates by themselves.
if [[ -f /etc/ssl/certs/ca-certificates.crt ]]; then
    : "${PIP_CERT:=/etc/ssl/certs/ca-certificates.crt}" "${NODE_EXTRA_CA_CERTS:=$PIP_CERT}"
    export PIP_CERT NODE_EXTRA_CA_CERTS
fi

# wrap PROGRAM SETTINGS: the next PROGRAM on the PATH, after those lines of bash.
wrap() {
    cat >"$ENVIRONMENT/bin/$1" <<END
#!/bin/bash
$2
for program in \$(type -aP $1); do [[ \$program -ef \$0 ]] || exec "\$program" "\$@"; done
echo "$1: command not found" >&2; exit 127
END
    chmod +x "$ENVIRONMENT/bin/$1"
}

# Prints bash that gives a sandbox its own copy of a build cache, in a folder that is no part of the agent's work.
own_copy() {
    echo "[[ -d /var/lib/lemans/$1 ]] || cp -Rp $ENVIRONMENT/$1 /var/lib/lemans/$1 || exit 126"
}
