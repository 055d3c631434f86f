# Starts one of the five services. simulator.py mirrors this file and api.sh, and the contract tests hold them together.
export SERVICE="$1"
echo "INFO starting $SERVICE"
if [ $# -gt 1 ]; then
  echo "FATAL unknown option $2"
  exit 1
fi
if [ ! -x /bin/httpd ]; then
  echo "FATAL /bin/httpd: not found"
  exit 127
fi
if [ "$SERVICE" = payments-api ]; then
  echo "INFO loading the ledger into memory"
  ledger=$(printf '%12000000s' .) # in this shell, so that the kernel's victim is the container's first process
  unset ledger
fi
trap 'exit 0' TERM
/bin/httpd -f -p 127.0.0.1:5432 -h /app/store & # stands in for the database and the cache
/bin/httpd -f -p 8080 -h /app/www &
echo "INFO listening on port 8080"
wait
