# Starts the array `entrypoint`, and waits up to `patience` seconds for it to reach its command, an endless sleep.
say_variables before
# Without job control, a background command would ignore SIGINT.
set -m
"${entrypoint[@]}" &
started=$!
set +m
SECONDS=0
while [[ -d /proc/$started ]]; do
    ((SECONDS < patience)) || exit 0
    for file in /proc/[0-9]*/cmdline; do
        { read -rd '' program && read -rd '' argument && ! read -rd ''; } 2>/dev/null <"$file" || continue
        [[ ${program##*/} == sleep && $argument == infinity ]] || continue
        while IFS= read -rd '' entry; do printf '\036after %s\037' "$entry"; done 2>/dev/null <"${file%/*}/environ"
        exit 0
    done
    sleep 0.05
done
wait "$started"
