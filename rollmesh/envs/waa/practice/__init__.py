"""A practice desktop that speaks Windows Agent Arena's protocol.

    evaluate_api -> programs -> script      what a request asks for, which is interpreted and never run
    vm_api ------------^          |
                                  v
                     machine -> devices --XTEST--> Xvfb --events--> window -> apps

`server.serve` starts it all, and `tasks` holds the tasks.
"""
