// Prints the requests that the vendors' own libraries make for the sales in tests/it/outside.rs. `tsc` checks
// the arguments against their types. Nothing is sent.
import * as lemon from "@lemonsqueezy/lemonsqueezy.js";
import { Paddle } from "@paddle/paddle-node-sdk";
import { createPolar } from "@polar-sh/sdk/2026-10";
import Stripe from "stripe";

/** @type {object[]} */
const requests = [];
/** @param {RequestInfo | URL} input @param {RequestInit} [options] */
globalThis.fetch = async (input, options) => {
  const request = new Request(input, options);
  const text = await request.text();
  const body = text.startsWith("{") ? JSON.parse(text) : Object.fromEntries(new URLSearchParams(text));
  requests.push({ method: request.method, path: new URL(request.url).pathname, body });
  return Response.json({ data: {} });
};

const [email, metadata] = ["ada@example.com", { user_id: "ada" }];
const [success_url, cancel_url, return_url] = ["thanks", "back", "account"].map((page) => `https://shop.example/${page}`);

/** @type {Record<string, (() => Promise<unknown>)[]>} */
const calls = {};

const stripe = new Stripe("sk_test_none", { httpClient: Stripe.createFetchHttpClient(globalThis.fetch) });
/** @param {string} sold @param {number} quantity */
const session = (sold, quantity) => ({
  customer: "cus_100",
  line_items: [{ price: `price_${sold}`, quantity }],
  metadata: { ...metadata, product_id: `prod_${sold}`, tallyhook_price_id: `price_${sold}`, tallyhook_quantity: quantity },
  success_url,
  cancel_url,
});
calls.stripe = [
  () => stripe.prices.retrieve("price_1"),
  () => stripe.prices.retrieve("price_pack"),
  () => stripe.customers.create({ email, metadata }),
  () => stripe.checkout.sessions.create({ ...session("1", 3), mode: "subscription", subscription_data: { metadata, trial_period_days: 7 } }),
  () => stripe.checkout.sessions.create({ ...session("1", 1), mode: "subscription", subscription_data: { metadata } }),
  () => stripe.checkout.sessions.create({ ...session("pack", 1), mode: "payment", payment_intent_data: { metadata } }),
  () => stripe.checkout.sessions.retrieve("cs_101"),
  () => stripe.checkout.sessions.expire("cs_101"),
  () => stripe.billingPortal.sessions.create({ customer: "cus_100", return_url }),
];

const paddle = new Paddle("none");
/** @param {string} priceId @param {number} quantity */
const transaction = (priceId, quantity) => () =>
  paddle.transactions.create({ items: [{ priceId, quantity }], customerId: "ctm_100", customData: metadata });
calls.paddle = [
  () => paddle.prices.get("pri_1"),
  () => paddle.prices.get("pri_pack"),
  () => paddle.customers.create({ email, customData: metadata }),
  transaction("pri_1", 3),
  transaction("pri_1", 1),
  transaction("pri_pack", 1),
  () => paddle.transactions.get("txn_101"),
  () => paddle.customerPortalSessions.create("ctm_100", []),
];

const polar = createPolar({ accessToken: "none" });
const buyer = { metadata, success_url, return_url: cancel_url };
const newBuyer = { ...buyer, external_customer_id: "ada", customer_email: email, customer_metadata: metadata };
calls.polar = [
  () => polar.products.get("prod_1"),
  () => polar.products.get("prod_pack"),
  () => polar.checkouts.create({ ...newBuyer, products: ["prod_1"], seats: 3, trial_interval: "day", trial_interval_count: 7 }),
  () => polar.checkouts.create({ ...newBuyer, products: ["prod_1"], seats: 1, allow_trial: false }),
  () => polar.checkouts.create({ ...buyer, products: ["prod_pack"], seats: 1, customer_id: "cus_1" }),
  () => polar.checkouts.get("cs_100"),
  () => polar.customerSessions.create({ customer_id: "cus_1", return_url }),
];

lemon.lemonSqueezySetup({ apiKey: "none" });
/** @param {number} variant @param {lemon.NewCheckout} more */
const checkout = (variant, more) => () =>
  lemon.createCheckout(7, variant, {
    ...more,
    productOptions: { enabledVariants: [variant], redirectUrl: success_url },
    checkoutData: { email, custom: metadata, ...more.checkoutData },
    expiresAt: "in an hour",
  });
calls.lemonsqueezy = [
  ...[11, 12].map((id) => () => lemon.getVariant(id)),
  ...[1, 2].map((id) => () => lemon.getProduct(id)),
  () => lemon.createCustomer(7, { name: email, email }),
  checkout(11, { checkoutData: { variantQuantities: [{ variantId: 11, quantity: 3 }] } }),
  checkout(11, { checkoutOptions: { skipTrial: true } }),
  checkout(12, {}),
  () => lemon.getCustomer(9100),
];

// The reply is empty, which a library may not like. Its request is recorded by then.
for (const call of calls[process.argv[2]]) await call().catch(() => {});
console.log(JSON.stringify(requests));
