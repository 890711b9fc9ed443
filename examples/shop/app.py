"""A small shop. It has no webhook handler, no processor's library, and no table of what people have paid for."""

import os
from pathlib import Path
from typing import Any

import httpx
import psycopg
from flask import Flask, abort, flash, g, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue

app = Flask(__name__)
app.config.update(SECRET_KEY=os.environ["SECRET_KEY"], SESSION_COOKIE_SAMESITE="Lax")

TOKEN = {"Authorization": "Bearer " + os.environ["TALLYHOOK_APP_TOKEN"]}
tallyhook = httpx.Client(base_url=os.environ["TALLYHOOK_URL"] + "/v1/users", headers=TOKEN, timeout=15)


@app.post("/billing/<any(checkout, portal):page>")
def billing(page: str) -> ResponseReturnValue:
    back, price = url_for("home", _external=True), request.form.get("price")
    order = {"price": price, "quantity": request.form.get("seats", 1, int), "success_url": f"{back}?bought={price}"}
    link = tallyhook.post(f"/{user_id()}/{page}", json=order if page == "checkout" else {"return_url": back}).json()
    return redirect(link["url"], 303) if "url" in link else tell(link["message"])


@app.get("/")
def home() -> ResponseReturnValue:
    if "user_id" not in session:
        return render_template("sign_in.html")
    bought = request.args.get("bought")
    has = tallyhook.get(f"/{user_id()}/access", params={"for": bought, "wait": "10s"} if bought else {}).json()
    projects = value("SELECT projects FROM users WHERE id = %s", user_id())
    return render_template("home.html", has=has, projects=projects)


@app.post("/projects")
def add_project() -> ResponseReturnValue:
    has_room = "projects < tallyhook.limit_of(id::text, 'projects')"
    added = value(f"UPDATE users SET projects = projects + 1 WHERE id = %s AND {has_room} RETURNING true", user_id())
    return tell("The project was added." if added else "You have reached your limit.")


@app.post("/renders")
def add_render() -> ResponseReturnValue:
    # The credit and the work commit together, or neither does.
    is_paid = "(SELECT tallyhook.spend(%s, 'renders', 1))"
    update = f"UPDATE users SET renders = renders + 1 WHERE id = %s AND {is_paid} RETURNING true"
    return tell("Rendered, for one credit." if value(update, user_id(), user_id()) else "You have no credits left.")


@app.post("/members")
def add_member() -> ResponseReturnValue:
    value("SELECT tallyhook.add_member(%s, %s)", user_id(), find_or_add_user(request.form["name"]))
    return tell("They are in your team.")


@app.post("/sign-in")
def sign_in() -> ResponseReturnValue:
    """Anybody may be anybody here. Put your own sign-in in its place."""
    session["user_id"] = find_or_add_user(request.form["name"])
    return redirect(url_for("home"))


@app.cli.command()
def setup() -> None:
    """Makes the table and defines the plans. It can be run again."""
    with psycopg.connect(os.environ["DATABASE_URL"]) as database:
        for name in ["schema.sql", "billing.sql"]:
            database.execute((Path(__file__).parent / name).read_bytes())


@app.errorhandler(psycopg.DataError)
def refused(error: psycopg.DataError) -> ResponseReturnValue:
    return tell(str(error.diag.message_primary))


@app.teardown_appcontext
def close_database(_error: BaseException | None) -> None:
    if "database" in g:
        g.database.close()


def value(sql: str, *parameters: object) -> Any:
    if "database" not in g:
        g.database = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
    row = g.database.execute(sql, parameters).fetchone()
    return row and row[0]


def find_or_add_user(name: str) -> str:
    insert = "INSERT INTO users (name) VALUES (%s) ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING id"
    return str(value(insert, name))


def user_id() -> str:
    return str(session.get("user_id") or abort(redirect(url_for("home"))))


def tell(text: str) -> ResponseReturnValue:
    flash(text)
    return redirect(url_for("home"), 303)
