// Signs in, finds a dead letter and replays it: `node browser.js CHROMIUM URL TOKEN MARKUP`.
import assert from "node:assert/strict";
import { chromium } from "playwright-core";

const [executablePath, url, token, markup] = process.argv.slice(2);
const args = ["--disable-gpu", "--disable-quic", "--disable-background-networking"];
const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage();
  const requested = [];
  page.on("request", (request) => requested.push(request.url()));
  const text = () => page.locator("body").innerText();
  const showsAsText = async (expected) => {
    await page.getByText(expected).first().waitFor();
    assert.equal(await page.locator("img").count(), 0);
  };

  await page.goto(`${url}/object?source=stripe&id=cus_1`);
  assert.doesNotMatch(await text(), /cus_1|example\.com|Events/);
  await page.getByLabel("Token").fill(token);
  await page.getByRole("button", { name: "Sign in" }).click();
  await page.locator("dd", { hasText: markup }).waitFor();
  await showsAsText(`odd.${markup}`);

  await page.getByRole("link", { name: "Dead letters" }).click();
  await showsAsText(`handler picky: ${markup}`);
  await page.getByRole("link", { name: "2 with this error" }).click();
  await page.getByLabel("Choose e3").check();
  await page.getByRole("button", { name: "Replay chosen" }).click();
  await page.getByLabel("Note").fill("from a browser");
  await page.getByRole("button", { name: "Replay 1" }).click();
  await page.getByRole("link", { name: "e3", exact: true }).click();
  await showsAsText(`odd.${markup}`);
  const deadline = Date.now() + 60_000;
  while (!(await text()).includes("Processed")) {
    assert(Date.now() < deadline, "the event was not processed");
    await page.reload();
  }

  await page.getByRole("button", { name: "Sign out" }).click();
  await page.getByLabel("Token").waitFor();
  assert.deepEqual(requested.filter((address) => !address.startsWith(url)), []);
} finally {
  await browser.close();
}
