import uuid
from pathlib import Path

import pytest


def sign_in(shop):
    client = shop.test_client()
    client.post("/sign-in", data={"name": str(uuid.uuid4())})
    return client


@pytest.fixture
def user(shop):
    return sign_in(shop)


def start_checkout(user, offer, quantity=1):
    """Returns the checkout's id, and the page to which Stripe sends the buyer afterwards."""
    thanks = user.post(f"/buy/{offer}", data={"quantity": quantity}).location
    return thanks.rpartition("=")[2], thanks


def buy(user, processor, offer, quantity=1):
    checkout_id, thanks = start_checkout(user, offer, quantity)
    checkout = processor.pay(checkout_id)
    processor.send("checkout.session.completed", checkout)
    assert "It is yours" in user.get(thanks).text
    return checkout


def take_back(processor, checkout, kind, status, amount):
    intent = checkout["payment_intent"]
    paid_by = {"payment_intent": intent, "charge": intent.replace("pi_", "ch_")}
    object = processor.add(kind, kind, status=status, amount=amount, currency="usd", **paid_by)
    processor.send(f"{kind}.created", object)
    return object


@pytest.mark.parametrize("offer", ["monthly", "yearly"])
def test_a_subscription_opens_the_page_with_its_seats_until_it_ends(shop, user, processor, offer):
    assert user.get("/reports").status_code == 402
    subscription = processor.objects[buy(user, processor, offer, 5)["subscription"]]
    assert user.get("/reports").status_code == 200
    assert "Seats: 5." in user.get("/").text
    assert sign_in(shop).get("/reports").status_code == 402

    processor.send("customer.subscription.updated", subscription | {"status": "past_due"})
    assert user.get("/reports").status_code == 200
    processor.send("customer.subscription.deleted", subscription | {"status": "canceled"})
    assert user.get("/reports").status_code == 402


def test_a_lifetime_deal_lasts_until_it_is_refunded_in_full(user, processor):
    checkout = buy(user, processor, "lifetime")
    take_back(processor, checkout, "refund", "succeeded", 900)
    assert user.get("/reports").status_code == 200
    take_back(processor, checkout, "refund", "succeeded", 19000)
    assert user.get("/reports").status_code == 402


def test_credits_are_spent_and_clawed_back(user, processor):
    assert user.post("/render").status_code == 402
    checkout = buy(user, processor, "credits", 2)
    assert user.post("/render").status_code == 200
    assert "Seats: 0. Credits: 199." in user.get("/").text

    take_back(processor, checkout, "refund", "succeeded", 500)
    assert "Credits: 149." in user.get("/").text
    dispute = take_back(processor, checkout, "dispute", "needs_response", 1500)
    assert "Credits: -1." in user.get("/").text
    assert user.post("/render").status_code == 402
    processor.send("charge.dispute.closed", dispute | {"status": "won"})
    assert "Credits: 149." in user.get("/").text


@pytest.mark.parametrize("offer", ["monthly", "lifetime"])
def test_the_success_page_is_right_though_no_webhook_comes(shop, user, processor, offer):
    checkout_id, thanks = start_checkout(user, offer)
    processor.pay(checkout_id)
    assert "It is yours" in user.get(thanks).text
    assert user.get("/reports").status_code == 200
    assert "being confirmed" in sign_in(shop).get(thanks).text


def test_the_success_page_does_not_thank_for_a_payment_that_has_not_come(user, processor):
    checkout_id, thanks = start_checkout(user, "lifetime")
    checkout = processor.pay(checkout_id)
    checkout["payment_status"] = "unpaid"
    assert "being confirmed" in user.get(thanks).text
    processor.send("checkout.session.async_payment_failed", checkout)
    assert "did not go through" in user.get(thanks).text
    assert user.get("/reports").status_code == 402


def test_the_billing_code_has_at_most_25_lines():
    folder = Path(__file__).parent
    python = (folder / "billing.py").read_text()
    lines = (python + (folder / "billing.sql").read_text()).splitlines()
    not_code = ("#", "--", '"""', "import ", "from ")
    assert (
        len([line for line in lines if line.strip() and not line.strip().startswith(not_code)])
        <= 25
    )
