# Model-written sample tasks, which need only BusyBox. `setup` runs in /app when the image is built. Each of the `checks`
# is a test, run there by `sh -e`, and each fails until something has been done. `services` are Compose's.
tasks:
  count-errors:
    instruction: |
      /app/service.log has one event a line: time, level, component, message. Write the number of ERROR events to
      /app/count.txt, and the component that has the most of them to /app/worst.txt.
    setup: |
      for i in $(seq 1 90); do
        level=INFO part=web note=served
        [ $((i % 4)) != 0 ] || part=cache
        [ $((i % 6)) != 0 ] || part=ledger
        [ $((i % 3)) != 0 ] || level=ERROR note=refused
        [ $((i % 30)) != 1 ] || note="recovered from ERROR"
        [ $((i % 18)) != 3 ] || part=mail
        echo "t$i $level $part $note"
      done > service.log
    solution: |
      awk '$2 == "ERROR"' service.log | wc -l > count.txt
      awk '$2 == "ERROR" { print $3 }' service.log | sort | uniq -c | sort -rn | awk 'NR == 1 { print $2 }' > worst.txt
    checks:
      count: '[ "$(tr -d " \n" < count.txt)" = 30 ]'
      worst: '[ "$(tr -d " \n" < worst.txt)" = ledger ]'

  fix-script:
    instruction: |
      /app/total.sh should print the sum of the whole numbers in the file that its argument names, one a line. Repair it,
      so that `/app/total.sh FILE` works, also for an empty file and for a name with spaces.
    setup: |
      cat > total.sh <<'END'
      #!/bin/sh
      sum=1
      cat $1 | while read -r number; do sum=$((sum + number)); done
      echo $sum
      END
    solution: |
      cat > total.sh <<'END'
      #!/bin/sh
      awk '{ sum += $1 } END { print sum + 0 }' "$1"
      END
      chmod +x total.sh
    checks:
      sum: 'printf "40\n-3\n15\n" > /tmp/n; [ "$(./total.sh /tmp/n)" = 52 ]'
      empty: 'printf "" > /tmp/n; [ "$(./total.sh /tmp/n)" = 0 ]'
      spaces: 'seq 4 > "/tmp/a b"; [ "$(./total.sh "/tmp/a b")" = 10 ]'

  lock-keys:
    instruction: |
      Make every file under /app/keys whose name ends in .key readable and writable by its owner alone (mode 600), and
      list their full paths, sorted, in /app/locked.txt. Leave the other files' modes as they are.
    setup: |
      mkdir -p keys/old "keys/new site"
      touch keys/web.key keys/web.pub keys/old/db.key "keys/new site/api.key" keys/key.txt
      find keys -type f -exec chmod 644 {} +
    solution: |
      find /app/keys -name '*.key' -exec chmod 600 {} +
      find /app/keys -name '*.key' | sort > locked.txt
    checks:
      modes: |
        [ "$(stat -c %a keys/web.key keys/old/db.key "keys/new site/api.key" keys/web.pub keys/key.txt | xargs)" \
          = "600 600 600 644 644" ]
      list: 'printf "/app/keys/%s.key\n" "new site/api" old/db web | cmp - locked.txt'

  pack-reports:
    instruction: |
      Pack the .csv files of /app/reports that are not empty into /app/reports.tar.gz, without any folder in their names.
      Then delete the empty ones from /app/reports, and nothing else.
    setup: |
      mkdir reports
      echo north,4 > reports/april.csv
      echo south,9 > reports/june.csv
      touch reports/may.csv reports/notes.txt
    solution: |
      cd reports
      find . -name '*.csv' -size 0 -exec rm {} +
      tar -czf ../reports.tar.gz *.csv
    checks:
      archive: |
        [ "$(tar -tzf reports.tar.gz | sed 's,^\./,,' | sort | xargs)" = "april.csv june.csv" ]
        [ "$(tar -xzOf reports.tar.gz | sort | xargs)" = "north,4 south,9" ]
      tidied: '[ "$(ls reports | xargs)" = "april.csv june.csv notes.txt" ]'

  serve-page:
    instruction: |
      Serve the folder /app/site over HTTP on port 8080, and leave the server running. The path /health should answer
      with the word ok. BusyBox's httpd is installed.
    setup: |
      mkdir site
      echo 'Ferries leave at nine.' > site/index.html
    solution: |
      echo ok > site/health
      httpd -p 8080 -h /app/site
    checks:
      page: 'wget -qO- http://127.0.0.1:8080/ | grep -q "leave at nine"'
      health: '[ "$(wget -qO- http://127.0.0.1:8080/health)" = ok ]'

  answer-installer:
    instruction: |
      Run /app/install, which asks questions. Install for the region that /app/README names, with 3 workers.
    setup: |
      echo 'This depot belongs to the region polar-2.' > README
      cat > install <<'END'
      #!/bin/sh
      printf 'Workers? '; read -r workers
      printf 'Region? '; read -r region
      printf 'Type yes to go on: '; read -r sure
      [ "$sure" = yes ] || exit 1
      echo "$region/$workers" | sha256sum > /app/installed
      echo Installed.
      END
      chmod +x install
    solution: |
      printf '3\npolar-2\nyes\n' | ./install
    checks:
      installed: 'echo polar-2/3 | sha256sum | cmp - installed'

  follow-links:
    instruction: |
      The host `depot` serves files over HTTP on port 8000. Its /start names the next path, and so on, until one gives a
      parcel number. Write that number to /app/parcel.txt.
    services:
      depot:
        image: busybox:1.37
        command:
          - sh
          - -c
          - >-
            mkdir /www && cd /www && echo next /aisle > start && echo next /shelf > aisle && echo parcel 48213 > shelf
            && exec httpd -f -p 8000
        healthcheck: {test: "wget -qO- http://127.0.0.1:8000/start", interval: 1s, retries: 30}
    solution: |
      set -- next /start
      while [ "$1" = next ]; do set -- $(wget -qO- "http://depot:8000$2"); done
      echo "$2" > parcel.txt
    checks:
      parcel: '[ "$(tr -d " \n" < parcel.txt)" = 48213 ]'
