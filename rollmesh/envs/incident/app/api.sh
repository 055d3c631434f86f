#!/bin/sh
# Answers one request, as a CGI script: /check on every service, /token on auth-service, /pay/TOKEN on payments-api.

answer() {
  printf 'Status: %s\r\nContent-Type: text/plain\r\n\r\n%s' "$1" "$2"
  exit
}

fail() {
  echo "ERROR $1" >&2
  answer "${2:-500 Internal Server Error}" "$1"
}

# HOST PORT PATH. A model chooses some hosts, so only the names in /etc/hosts lead anywhere.
fetch() {
  address=$(awk -v host="$1" '$2 == host { print $1; exit }' /etc/hosts)
  [ -n "$address" ] && timeout 3 wget -q -Y off -O - "http://$address:$2/$3" 2>&1
}

read_store() {
  [ "$(fetch "$1" 5432 "$2")" = "$2 ready" ]
}

use_database() {
  place=${DATABASE_URL#db://}
  [ "$place" != "$DATABASE_URL" ] && [ "${place#*/}" = payments ] && read_store "${place%%/*}" payments ||
    fail "cannot reach the database at $DATABASE_URL"
}

token() {
  printf 'shopper.%s' "$JWT_SECRET" | sha256sum | cut -c 1-32
}

# SERVICE PATH, leaving the answer in $reply.
call() {
  reply=$(fetch "$1" 8080 "cgi-bin/api/$2") && return
  case $reply in *" 401 "*) fail "$1 rejects the token of auth-service with 401" ;; esac
  return 1
}

need() {
  call "$1" "$2" || fail "$1 is unavailable"
}

case $SERVICE$PATH_INFO in
auth-service/token) answer "200 OK" "$(token)" ;;
auth-service/check) call payments-api "pay/$(token)" ;;
payments-api/pay/*)
  [ "${PATH_INFO#/pay/}" = "$(token)" ] || fail "a token's signature does not match JWT_SECRET" "401 Unauthorized"
  use_database
  ;;
payments-api/check | payments-worker/check) use_database ;;
inventory-service/check) read_store "$REDIS_HOST" stock || fail "cannot reach the cache at $REDIS_HOST" ;;
checkout-frontend/check)
  need inventory-service check
  need auth-service token
  need payments-api "pay/$reply"
  ;;
*) answer "404 Not Found" "" ;;
esac
echo "INFO served a request" >&2
answer "200 OK" ok
