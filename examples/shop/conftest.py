"""Runs the shop against `tallyhook dev` and a stand-in for Stripe."""

import importlib
import itertools
import os
import threading
import time

import psycopg
import pytest
import requests
import stripe
from flask import Flask, abort, request
from werkzeug.serving import make_server

SECRET, TOKEN = "whsec_example", "the-shops-own-token"
PRICES = {
    "price_monthly": ("prod_pro", 900),
    "price_yearly": ("prod_pro", 9000),
    "price_lifetime": ("prod_lifetime", 19900),
    "price_credits": ("prod_credits", 1000),
}


class FakeStripe:
    """Makes checkouts, answers tallyhook's reads, and sends a webhook only when told to."""

    def __init__(self):
        self.objects, self.lines, self.numbers = {}, {}, itertools.count(1)
        self.webhook_url = self.database_url = None
        self.api = Flask("stripe")
        self.api.post("/v1/checkout/sessions")(self.create_checkout)
        self.api.get("/v1/<path:path>")(self.read)

    def add(self, prefix, kind, **fields):
        id = f"{prefix}_{next(self.numbers)}"
        created = int(time.time())
        self.objects[id] = dict(id=id, object=kind, created=created, livemode=False, **fields)
        return self.objects[id]

    def create_checkout(self):
        form = request.form
        price, quantity = form["line_items[0][price]"], int(form["line_items[0][quantity]"])
        product, unit_amount = PRICES[price]
        total = unit_amount * quantity
        assert (form["mode"] == "subscription") == (product == "prod_pro")
        checkout = self.add("cs", "checkout.session", mode=form["mode"], status="open")
        checkout.update(amount_total=total, currency="usd", payment_status="unpaid")
        checkout["metadata"] = {"user_id": form["metadata[user_id]"]}
        # A buyer would pay first, and then be sent here.
        checkout["url"] = form["success_url"].replace("{CHECKOUT_SESSION_ID}", checkout["id"])
        price = {"id": price, "product": product}
        line = {"id": "li_1", "price": price, "quantity": quantity, "amount_total": total}
        self.lines[checkout["id"]] = {"object": "list", "data": [line], "has_more": False}
        return checkout

    def read(self, path):
        *before, last = path.split("/")
        if last == "line_items":
            return self.lines[before[-1]]
        if last in ("events", "subscriptions"):
            return {"object": "list", "data": [], "has_more": False}
        return self.objects.get(last) or abort(404)

    def pay(self, checkout_id):
        checkout = self.objects[checkout_id]
        checkout.update(status="complete", payment_status="paid")
        if checkout["mode"] == "subscription":
            items = self.lines[checkout_id]
            checkout["subscription"] = self.add(
                "sub", "subscription", status="active", items=items
            )["id"]
        else:
            checkout["payment_intent"] = checkout_id.replace("cs_", "pi_")
        return checkout

    def send(self, event_type, object):
        """Returns once tallyhook has applied the event. Each is later than the one before."""
        number = next(self.numbers)
        event = {"id": f"evt_{number}", "type": event_type, "livemode": False}
        event.update(created=int(time.time()) + number, data={"object": object})
        body, now = self.api.json.dumps(event), int(time.time())
        signature = stripe.WebhookSignature._compute_signature(f"{now}.{body}", SECRET)
        headers = {"Stripe-Signature": f"t={now},v1={signature}"}
        requests.post(self.webhook_url, body, headers=headers, timeout=10).raise_for_status()
        deadline = time.monotonic() + 30
        select = "SELECT FROM tallyhook.processed_events WHERE event_id = %s"
        with psycopg.connect(self.database_url, autocommit=True) as database:
            while not database.execute(select, [event["id"]]).rowcount:
                assert time.monotonic() < deadline, "the event was not applied"
                time.sleep(0.02)


@pytest.fixture(scope="session")
def processor():
    fake = FakeStripe()
    server = make_server("127.0.0.1", 0, fake.api, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stripe.api_base = f"http://127.0.0.1:{server.port}"
    yield fake
    server.shutdown()


@pytest.fixture(scope="session")
def shop(dev, processor):
    printed, _ = dev(
        STRIPE_WEBHOOK_SECRET=SECRET,
        STRIPE_API_KEY="rk_test_example",
        TALLYHOOK_SOURCES__STRIPE__API_URL=stripe.api_base,
        TALLYHOOK_ADMIN__APP_TOKEN=TOKEN,
    )
    processor.webhook_url, processor.database_url = printed["Webhooks"], printed["Database"]
    os.environ.update(
        DATABASE_URL=printed["Database"],
        TALLYHOOK_URL=printed["Console"].rstrip("/"),
        TALLYHOOK_APP_TOKEN=TOKEN,
        SECRET_KEY="example",
        STRIPE_SECRET_KEY="sk_test_example",
    )
    app = importlib.import_module("app").app
    app.test_cli_runner().invoke(args=["setup"], catch_exceptions=False)
    return app
