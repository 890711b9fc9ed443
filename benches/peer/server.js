// stripe-sync-engine behind the least server that will carry it.
const { StripeSync, runMigrations } = require("@supabase/stripe-sync-engine");
const { fastify } = require("fastify");
const Stripe = require("stripe");

/** @param {string} databaseUrl @param {string} stripeWebhookSecret */
async function serve(databaseUrl, stripeWebhookSecret) {
  await runMigrations({ databaseUrl, schema: "stripe" });
  const stripeSecretKey = "sk_test_unused";
  const poolConfig = { connectionString: databaseUrl, max: 10 };
  const sync = new StripeSync({ poolConfig, stripeSecretKey, stripeWebhookSecret });
  // Should it ever call the API, it fails on loopback and the benchmark stops.
  sync.stripe = new Stripe(stripeSecretKey, { host: "127.0.0.1", port: 1, protocol: "http" });
  // Without this index, which it lacks, it slows as subscriptions add up.
  await sync.postgresClient.query("CREATE INDEX ON stripe.subscription_items (subscription)");

  const server = fastify();
  server.addContentTypeParser("application/json", { parseAs: "buffer" }, (_, body, done) => done(null, body));
  server.post("/webhooks/stripe", async (request) => {
    await sync.processWebhook(/** @type {Buffer} */ (request.body), String(request.headers["stripe-signature"]));
    return { received: true };
  });
  const address = new URL(await server.listen({ host: "127.0.0.1", port: 0 })).host;
  console.log(`Listening public=${address} admin=${address} sources=stripe`);
}

serve(process.argv[2], process.argv[3]);
