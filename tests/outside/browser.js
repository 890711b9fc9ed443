// Does the console's jobs at one width: `node browser.js CHROMIUM URL TOKEN MARKUP WIDTH`.
import assert from "node:assert/strict";
import { chromium } from "playwright-core";

const [executablePath, url, token, markup, width] = process.argv.slice(2);
const args = ["--disable-gpu", "--disable-quic", "--disable-background-networking"];
const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage({ viewport: { width: Number(width), height: 800 } });
  const requested = [];
  page.on("request", (request) => requested.push(request.url()));
  const text = () => page.locator("body").innerText();
  const showsAsText = async (expected) => {
    await page.getByText(expected).first().waitFor();
    assert.equal(await page.locator("img").count(), 0);
  };

  // Nothing is cut off or hidden, and on a phone every control is large enough for a finger.
  const fits = async () => {
    // A page's text comes before its style sheet.
    await page.waitForLoadState("load");
    const faults = await page.evaluate(() => {
      const all = (selector) => [...document.querySelectorAll(selector)];
      const box = (element) => element.getBoundingClientRect();
      const controls = innerWidth > 640 ? [] : all("nav a, td a, h2 a, button, .button, select, summary, input:not([type=hidden])");
      return [
        ...all("html, .scroll").filter((element) => element.scrollWidth > element.clientWidth),
        ...all("td").filter((cell) => cell.textContent.trim() && box(cell).width === 0),
        ...controls.filter((control) => box(control).height < 44 || box(control).width < 44),
      ].map((element) => element.outerHTML.slice(0, 200));
    });
    assert.deepEqual(faults, [], page.url());
  };
  const open = async (name) => {
    await page.locator("nav").getByRole("link", { name }).click();
    await page.locator("nav [aria-current]", { hasText: name }).waitFor();
    await fits();
  };

  await page.goto(`${url}/object?source=stripe&id=cus_1`);
  assert.doesNotMatch(await text(), /cus_1|example\.com|Events/);
  await page.getByLabel("Token").fill(token);
  await page.getByLabel("Your name").fill("Ada");
  await page.getByRole("button", { name: "Sign in" }).click();
  await page.locator("dd", { hasText: markup }).waitFor();
  await showsAsText(`odd.${markup}`);

  await fits();

  for (const name of ["Recipients", "Plans", "Books", "Audit", "Events", "Customers"]) await open(name);
  await page.getByLabel("Search").fill("a@EXAMPLE.com");
  await page.getByRole("button", { name: "Find" }).click();
  await showsAsText("Not everything has taken effect");
  await showsAsText("10.00 USD");
  await fits();

  await page.getByRole("link", { name: "Link to a user" }).click();
  await page.getByLabel("User id").fill("42");
  const confirm = async (outcome) => {
    await page.getByLabel("Note").fill("by phone");
    await fits();
    await page.getByRole("button", { name: "Review" }).click();
    await page.getByRole("button", { name: "Confirm" }).waitFor();
    await fits();
    await page.getByRole("button", { name: "Confirm" }).click();
    await showsAsText(outcome);
    await fits();
  };
  await confirm("It is linked");
  await page.getByRole("link", { name: "Give a plan" }).click();
  await page.getByLabel("Plan").selectOption("beta");
  await confirm("The plan is given");
  await page.getByRole("link", { name: "Take back" }).click();
  await confirm("The gift is taken back");
  await page.getByRole("link", { name: "Give credits" }).click();
  await page.getByLabel("Amount").fill("2500");
  await confirm("2,500");

  await open("Health");
  await showsAsText("Something is wrong");
  await page.getByRole("link", { name: "dead_letters" }).click();
  await showsAsText(`handler picky: ${markup}`);
  await page.getByRole("link", { name: "2 with this error" }).click();
  await page.getByLabel("Choose e3").check();
  await fits();
  await page.getByRole("button", { name: "Replay chosen" }).click();
  await page.getByLabel("Note").fill("from a browser");
  await fits();
  await page.getByRole("button", { name: "Replay 1" }).click();
  await showsAsText("Replayed 1.");
  await open("Audit");
  await page.getByRole("link", { name: "e3", exact: true }).click();
  await showsAsText(`odd.${markup}`);
  const deadline = Date.now() + 60_000;
  while (!(await text()).includes("Processed")) {
    assert(Date.now() < deadline, "the event was not processed");
    await page.reload();
  }
  await fits();

  await page.getByRole("button", { name: "Sign out" }).click();
  await page.getByLabel("Token").waitFor();
  assert.deepEqual(requested.filter((address) => !address.startsWith(url)), []);
} finally {
  await browser.close();
}
