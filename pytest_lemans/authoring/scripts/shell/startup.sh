# Starts the user's shell. The caller sets LEMANS_DESK and LEMANS_TASK.
grade() {
    local status=0
    "$BASH" -p "$LEMANS_DESK/grade" "$@" || status=$?
    # A grading may have replaced this folder with a copy.
    [[ . -ef $PWD ]] || cd -- "$PWD"
    return "$status"
}
export -f grade
[[ $- == *i* ]] || return 0

unset HISTFILE
PS1='[$LEMANS_TASK] \w \$ '
compgen -G "/usr/share/terminfo/?/$TERM" >/dev/null || compgen -G "/lib/terminfo/?/$TERM" >/dev/null ||
    compgen -G "/etc/terminfo/?/$TERM" >/dev/null || export TERM=xterm-256color
