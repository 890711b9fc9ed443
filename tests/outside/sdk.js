// Runs one check with the vendors' own libraries: `node sdk.js CHECK JSON`. Prints its result.
import { Webhook } from "standardwebhooks";
import Stripe from "stripe";

const checks = {
  sign: ({ body, secret }) => Stripe.webhooks.generateTestHeaderString({ payload: body, secret }),

  verifyRelay: ({ body, headers, secret }) =>
    Stripe.webhooks.constructEvent(body, headers["stripe-signature"], secret).id,

  verifyStandard: ({ body, headers, secret }) => new Webhook(secret).verify(body, headers).type,

  async page({ url, key, deletedCustomer }) {
    const { hostname: host, port } = new URL(url);
    const stripe = new Stripe(key, { host, port, protocol: "http", telemetry: false });
    const all = (list) => list.autoPagingToArray({ limit: 10000 });
    const events = await all(stripe.events.list({ limit: 100 }));
    return {
      events: new Set(events.map((event) => event.id)).size,
      newestFirst: events.every((event, at) => at === 0 || event.created <= events[at - 1].created),
      live: (await all(stripe.subscriptions.list())).length,
      all: (await all(stripe.subscriptions.list({ status: "all" }))).length,
      stub: await stripe.customers.retrieve(deletedCustomer),
      missing: await stripe.subscriptions.retrieve("sub_none").catch((error) => error.code),
    };
  },
};

console.log(JSON.stringify(await checks[process.argv[2]](JSON.parse(process.argv[3]))));
// After a retry the SDK leaves a socket open, which would keep Node waiting for over a minute.
process.exit(0);
