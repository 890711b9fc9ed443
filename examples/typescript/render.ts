// Takes a credit for a job, or offers a pack: `node build/render.js USER JOB`.
//
// The types come from the running server: `npm ci && npm run generate && npm run check`.
import createClient from "openapi-fetch";
import type { paths } from "./tallyhook.js";

const tallyhook = createClient<paths>({
  baseUrl: process.env.TALLYHOOK_URL,
  headers: { Authorization: `Bearer ${process.env.TALLYHOOK_APP_TOKEN}` },
});

async function render(user_id: string, job: string): Promise<string> {
  const params = { path: { user_id } };
  // With the job as its key, a request that is repeated takes nothing more.
  const spend = await tallyhook.POST("/v1/users/{user_id}/spend", {
    params,
    body: { name: "renders", amount: 1, key: job },
  });
  if (spend.error) throw new Error(spend.error.message);
  if (spend.data.spent) return `Rendered. Credits left: ${spend.data.balance}.`;

  const checkout = await tallyhook.POST("/v1/users/{user_id}/checkout", {
    params,
    body: { price: "price_pack", success_url: "https://example.com/thanks" },
  });
  if (checkout.error) throw new Error(checkout.error.message);
  return `Buy credits at ${checkout.data.url}`;
}

console.log(await render(process.argv[2], process.argv[3]));
