import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo

CONSUMER = Path(__file__).parent / "consumer.py"


def paid(number, reference, livemode=True):
    checkout = {"object": "checkout.session", "id": f"cs_{number}", "mode": "payment"}
    checkout.update(status="complete", payment_status="paid", client_reference_id=reference)
    event = {"id": f"evt_{number}", "type": "checkout.session.completed", "created": 1767225600}
    return json.dumps(event | {"livemode": livemode, "data": {"object": checkout}})


def test_each_live_order_ships_once_though_a_consumer_is_killed(dev):
    printed, run = dev(TALLYHOOK_WORKER__MAX_ATTEMPTS="2", TALLYHOOK_WORKER__RETRY_BASE="10ms")
    db = psycopg.connect(printed["Database"], autocommit=True)
    db.execute("\n".join(line for line in CONSUMER.read_text().splitlines() if line.endswith(";")))
    db.execute("""CREATE ROLE shipper LOGIN PASSWORD 'p'; GRANT INSERT ON shipments TO shipper;
        SELECT tallyhook.grant_access('shipper', 'app')""")
    url = make_conninfo(printed["Database"], user="shipper", password="p")

    def start():
        return subprocess.Popen([sys.executable, CONSUMER], env=os.environ | {"DATABASE_URL": url})

    def until(sql, expected):
        deadline = time.monotonic() + 60
        while (found := db.execute(sql).fetchall()) != expected:
            assert time.monotonic() < deadline, found
            time.sleep(0.05)

    consumers = [start()]
    try:
        # The first consumer is killed while it waits for this lock, with a message in hand.
        with db.transaction():
            db.execute("LOCK shipments")
            for event in [paid(1, "a"), paid(2, None), paid(3, "test", False), paid(4, "b")]:
                run("send", "--source", "stripe", "-", input=event)
            until("SELECT count(*) FROM pg_locks WHERE NOT granted", [(1,)])
            consumers[0].kill()
        consumers += [start(), start()]
        run("send", "--source", "stripe", "-", input=paid(5, "c"))
        until("SELECT pending, dead FROM tallyhook.queues", [(0, 1)])
        until("SELECT order_id FROM shipments ORDER BY 1", [("a",), ("b",), ("c",)])
        until("SELECT last_error LIKE 'NotNullViolation%' FROM tallyhook.dead_letters", [(True,)])
    finally:
        for consumer in consumers:
            consumer.kill()
            consumer.wait()
        db.close()
