"""Does a queue's work exactly once, since the claim, the work and the ack share a transaction.

Run any number of copies, under a role of the level `app`, after this SQL:

    SELECT tallyhook.add_queue('orders', 'became.checkout.paid', livemode => true);
    CREATE TABLE shipments (order_id text NOT NULL);
"""

import os

import psycopg

CLAIM = "SELECT receipt, message FROM tallyhook.claim('orders')"
SHIP = "INSERT INTO shipments VALUES (%s)"

with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as db:
    db.execute("LISTEN tallyhook_orders")
    while True:
        with db.transaction():
            for receipt, message in (claimed := db.execute(CLAIM).fetchall()):
                try:
                    with db.transaction():  # A failure undoes only its own message's work.
                        db.execute(SHIP, [message["object"]["reference"]])
                        db.execute("SELECT tallyhook.ack(%s)", [receipt])
                except Exception as error:  # noqa: BLE001
                    db.execute("SELECT tallyhook.nack(%s, %s)", [receipt, repr(error)])
        list(db.notifies(timeout=0 if claimed else 5, stop_after=1))
