"""A small shop. It has no webhook handler, and never sees a Stripe customer's id."""

import os
from pathlib import Path
from typing import Any

import psycopg
import requests
import stripe
from flask import Flask, abort, g, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue

import billing

QUANTITY_MAX = 100

app = Flask(__name__)
app.config.update(SECRET_KEY=os.environ["SECRET_KEY"], SESSION_COOKIE_SAMESITE="Lax")
stripe.api_key = os.environ["STRIPE_SECRET_KEY"]


@app.cli.command()
def setup() -> None:
    """Makes the tables and defines the plan. It can be run again."""
    with psycopg.connect(os.environ["DATABASE_URL"]) as database:
        for name in ["schema.sql", "billing.sql"]:
            database.execute((Path(__file__).parent / name).read_bytes())


def value(sql: str, *parameters: object) -> Any:
    if "database" not in g:
        g.database = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
    row = g.database.execute(sql, parameters).fetchone()
    return row and row[0]


@app.teardown_appcontext
def close_database(_error: BaseException | None) -> None:
    if "database" in g:
        g.database.close()


def user_id() -> str:
    return str(session.get("user_id") or abort(redirect(url_for("home"))))


def page(text: str) -> str:
    return render_template("message.html", text=text)


@app.post("/sign-in")
def sign_in() -> ResponseReturnValue:
    """Anybody may be anybody here. Put your own sign-in in its place."""
    session["user_id"] = value(
        "INSERT INTO users (name) VALUES (%s)"
        " ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING id",
        request.form["name"],
    )
    return redirect(url_for("home"))


@app.get("/")
def home() -> ResponseReturnValue:
    if "user_id" not in session:
        return render_template("sign_in.html")
    spent = value("SELECT credits_spent FROM users WHERE id = %s", user_id())
    return render_template(
        "home.html",
        offers=billing.PRICES,
        seats=value(billing.SEATS, user_id()),
        credits=value(billing.CREDITS, user_id()) - spent,
    )


@app.post("/buy/<offer>")
def buy(offer: str) -> ResponseReturnValue:
    quantity = request.form.get("quantity", 1, type=int)
    if offer not in billing.PRICES or not 1 <= quantity <= QUANTITY_MAX:
        abort(400)
    thanks_url = url_for("thanks", _external=True)
    return redirect(billing.checkout_url(user_id(), offer, quantity, thanks_url), 303)


@app.get("/thanks")
def thanks() -> ResponseReturnValue:
    try:
        status = billing.checkout_status(user_id(), request.args["checkout"])
    except requests.RequestException:
        status = None
    # Whoever is not sure to have failed must never be asked to pay again.
    if status is None:
        return page("Your payment is being confirmed.")
    return page(
        "Thank you. It is yours." if status == "paid" else "The payment did not go through."
    )


@app.get("/reports")
def reports() -> ResponseReturnValue:
    if not value(billing.CAN, user_id(), "reports"):
        return page("Reports need the Pro plan."), 402
    return page("Here are your reports.")


@app.post("/render")
def render() -> ResponseReturnValue:
    spend = (
        "UPDATE users SET credits_spent = credits_spent + 1"
        f" WHERE id = %s AND credits_spent < ({billing.CREDITS}) RETURNING true"
    )
    if not value(spend, user_id(), user_id()):
        return page("You have no credits left."), 402
    return page("Rendered, for one credit.")
