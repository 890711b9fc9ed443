import os
from pathlib import Path

import psycopg
from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def shows(page, text):
    expect(page.locator("body")).to_contain_text(text)


def click(page, button, and_see):
    page.get_by_role("button", name=button, exact=True).click()
    shows(page, and_see)


def row(sql, name):
    with psycopg.connect(os.environ["DATABASE_URL"]) as database:
        (user_id,) = database.execute("SELECT id::text FROM users WHERE name = %s", [name]).fetchone()
        return database.execute(sql, {"user": user_id}).fetchone()


def test_a_new_user_hits_the_limit_double_clicks_upgrade_pays_once_and_cancels(shop, sign_in):
    page = sign_in("ada")
    for count in [1, 2, 3]:
        click(page, "Add a project", f"Projects: {count} of 3.")
    click(page, "Add a project", "You have reached your limit.")
    click(page, "Manage billing", "no customer")

    page.get_by_role("button", name="Upgrade").dblclick(delay=5)
    shows(page, "This is a simulation")
    other_tab = page.request.post(f"{shop}/billing/checkout", form={"price": "price_monthly"})
    assert other_tab.url == page.url
    click(page, "Be declined", "Your card was declined.")
    click(page, "Pay", "Thank you. It is yours.")
    shows(page, "Projects: 3 of 50. Credits: 100.")
    click(page, "Add a project", "Projects: 4 of 50.")
    click(page, "Pay for a year", "already")
    made = """SELECT count(DISTINCT customer_id), count(DISTINCT s.id), sum(amount) FROM tallyhook.user_customers
        JOIN tallyhook.subscriptions s USING (customer_id) JOIN tallyhook.payments p USING (customer_id)
        WHERE user_id = %(user)s AND p.status = 'succeeded'"""
    assert row(made, "ada") == (1, 1, 1000)

    click(page, "Manage billing", "Portal for user")
    click(page, "Cancel", "It is cancelled")
    page.get_by_role("link", name="Return").click()
    shows(page, "pro: leaving")
    click(page, "Manage billing", "Portal for user")
    click(page, "End now", "It has ended.")
    page.get_by_role("link", name="Return").click()
    shows(page, "Projects: 4 of 3.")


def test_an_allowance_runs_out_and_a_refund_takes_a_pack_back(sign_in, tallyhook):
    page = sign_in("bob")
    for left in [4, 3, 2, 1, 0]:
        click(page, "Render, for one credit", f"Credits: {left}.")
    click(page, "Render, for one credit", "You have no credits left.")
    click(page, "Buy 500 credits", "once")
    click(page, "Pay", "Credits: 500.")
    click(page, "Render, for one credit", "Credits: 499.")

    (user_id, renders) = row("SELECT id::text, renders FROM users WHERE id::text = %(user)s", "bob")
    assert renders == 6
    _, run = tallyhook
    run("simulate", "refund", "--user", user_id, "--product", "price_pack")
    page.reload()
    shows(page, "Credits: -1.")


def test_a_team_has_as_many_seats_as_were_paid_for(sign_in):
    owner = sign_in("cy")
    owner.get_by_label("Seats").fill("2")
    click(owner, "Pay for a year", "200.00 USD a year")
    click(owner, "Pay", "It is yours.")
    for name, limit in [("di", 50), ("ed", 50), ("flo", 3)]:
        owner.get_by_label("Name").fill(name)
        with owner.expect_navigation():
            click(owner, "Add to my team", "They are in your team.")
        shows(member := sign_in(name), f"Projects: 0 of {limit}.")
    member.get_by_label("Name").fill("gus")
    click(member, "Add to my team", "nest")


def test_the_billing_code_has_at_most_15_lines():
    folder = Path(__file__).parent
    python = (folder / "app.py").read_text()
    own_part = python[python.index("TOKEN = ") : python.index('@app.get("/")')]
    elsewhere = [line for line in python.replace(own_part, "").splitlines() if "tallyhook" in line]
    lines = own_part.splitlines() + elsewhere + (folder / "billing.sql").read_text().splitlines()
    assert len([line for line in lines if line and not line.startswith("--")]) <= 15
