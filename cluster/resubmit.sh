#!/bin/sh
# Runs a command again when it has been killed, as by a lack of memory: `resubmit.sh rollmesh train ...`.
# A run that finishes, is stopped, or ends with a message is left as it is.
for try in 1 2 3 4 5 6 7 8 9 10; do
  "$@"
  status=$?
  case $status in
    134 | 135 | 137 | 139) echo "the driver died with status $status, in try $try of 10" >&2 ;;
    *) break ;;
  esac
done
exit $status
