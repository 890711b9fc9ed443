"""With billing.sql, all the billing code there is."""

import os
from urllib.parse import quote

import requests
import stripe

# Replace the ids with those of your own Stripe prices.
RECURRING = {"monthly": "price_monthly", "yearly": "price_yearly"}
PRICES = RECURRING | {"lifetime": "price_lifetime", "credits": "price_credits"}
CAN = "SELECT tallyhook.can(%s, %s)"
SEATS = "SELECT coalesce(sum(quantity), 0) FROM tallyhook.access(%s) WHERE plan = 'pro'"
CREDITS = "SELECT coalesce(sum(credits), 0) FROM credits_bought WHERE user_id = %s"


def checkout_url(user_id: str, offer: str, quantity: int, return_url: str) -> str:
    session = stripe.checkout.Session.create(
        mode="subscription" if offer in RECURRING else "payment",
        line_items=[{"price": PRICES[offer], "quantity": quantity}],
        metadata={"user_id": user_id},
        success_url=return_url + "?checkout={CHECKOUT_SESSION_ID}",
    )
    return str(session.url)


def checkout_status(user_id: str, checkout_id: str) -> str | None:
    """`paid` once the user has what they bought, `failed`, `expired`, or None while it is open."""
    url = f"{os.environ['TALLYHOOK_URL']}/v1/objects/stripe/{quote(checkout_id, safe='')}"
    token = {"Authorization": f"Bearer {os.environ['TALLYHOOK_APP_TOKEN']}"}
    got = requests.get(url + "?until=paid,failed,expired&wait=5s", headers=token, timeout=8).json()
    is_theirs = got.get("result") == "reached" and got["object"]["user_id"] == user_id
    return got["object"]["status"] if is_theirs else None
