# Looks up $ACCOUNT (a user, then perhaps a colon and a group) as Docker does, and finds a program that becomes it.
user=${ACCOUNT%%:*} group=${ACCOUNT#"$user"} name= uid= gid=0 home=/
group=${group#:}
while IFS=: read -r entry _ number primary _ folder _ || [[ $entry ]]; do
    [[ $user == "$entry" || $user == "$number" ]] || continue
    name=$entry uid=$number gid=$primary home=$folder
    break
done </etc/passwd
[[ $uid || $user == *[!0-9]* ]] || uid=$user
groups=
while IFS=: read -r entry _ number members || [[ $entry ]]; do
    if [[ $group ]]; then
        [[ $group == "$entry" ]] && group=$number
    elif [[ $name && ,$members, == *",$name,"* ]]; then
        groups+=,$number
    fi
done </etc/group
[[ $uid && $group != *[!0-9]* ]] || { echo lemans-unknown; exit; }
gid=${group:-$gid}
((uid != EUID)) || { echo "lemans-account |$home"; exit; }
for become in "setpriv --reuid=$uid --regid=$gid --groups=$gid$groups" \
    "chroot --userspec=+$uid:+$gid --groups=$gid$groups --skip-chdir /"; do
    $become true && { echo "lemans-account $become|$home"; exit; }
done
exit 1
