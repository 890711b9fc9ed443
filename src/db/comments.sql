-- The public interface describes itself: `\d+ tallyhook.events` in psql.
-- A relation or function without a comment is internal, and may change in any release.

DO $$
DECLARE
    r record;
BEGIN
    FOR r IN SELECT * FROM (VALUES
        ('events', 'Every verified event, and the queue that workers claim from.'),
        ('event_results', 'What came of each event: how often it arrived and failed, and which of its messages wait.'),
        ('queue', 'The pending events, and what each is waiting for.'),
        ('processed_events', 'Events that have taken effect. Outlives retention.'),
        ('dead_letters', 'Open failures. Close each with replay() or resolve().'),
        ('messages', 'Messages that a recipient wanted, and those about access, purchases and orders.'),
        ('deliveries', 'One row per message and destination.'),
        ('waiting_messages', 'Messages that wait for a handler: one that runs after the commit, or is paused.'),
        ('handlers', 'SQL handlers. Change them with add_handler() and its siblings.'),
        ('audit_log', 'What operators did.'),
        ('health', 'The state of each source, at a glance.'),
        ('destination_health', 'The state of each destination, at a glance.'),
        ('activity', 'Counts per minute, for the last seven days.'),
        ('rejections', 'Requests that were refused, and so not stored.'),
        ('signing_secrets', 'The secrets that running replicas have for each source, and when each was last used.'),
        ('drift', 'What the object sweep corrected.'),
        ('objects', 'The current state of every object that has an id.'),
        ('customers', 'Customers.'),
        ('products', 'Products.'),
        ('prices', 'Prices.'),
        ('subscriptions', 'Subscriptions, ended ones included.'),
        ('invoices', 'Invoices.'),
        ('payments', 'Attempts to take money, such as Stripe charges and Paddle transactions.'),
        ('payment_intents', 'Payment intents.'),
        ('refunds', 'Refunds.'),
        ('disputes', 'Disputes and inquiries.'),
        ('checkouts', 'Checkout sessions.'),
        ('subscription_items', 'The items of each subscription.'),
        ('invoice_payments', 'Each invoice with each payment that was made or tried for it.'),
        ('entitlements', 'What each customer may use now, by the rules of can().'),
        ('access_changes', 'Where the rules of an upgrade gave another answer than the release before.'),
        ('queues', 'Queues. Change them with add_queue() and remove_queue().'),
        ('recipient_health', 'The state of each handler, queue and destination, at a glance.'),
        ('alerts', 'What is wrong now.'),
        ('alert_thresholds', 'When each alert is raised. Change it with set_alert().'),
        ('plans', 'What define_plan() has defined.'),
        ('policy', 'What set_policy() has set. It has one row.'),
        ('grants', 'Each subscription item, purchase and gift, with each plan that it is in.'),
        ('user_customers', 'The customers that are each user''s own, by a link or by their own keys. A portal opens only for these.'),
        ('duplicate_subscriptions', 'The users who have two subscriptions that are to renew one plan.'),
        ('members', 'Who is in each team.'),
        ('credit_grants', 'Where each balance comes from. Ask for one user_id at a time.'),
        ('credit_spends', 'Where credits went.'),
        ('shop_orders', 'A shop''s orders by its own numbers, over all attempts to pay.'),
        ('purchases', 'Each one-off line of a checkout, invoice or transaction.'),
        ('subscription_history', 'Each change of a subscription''s status, items, cancellation or pause. Outlives retention.'),
        ('balance_entries', 'Each change of the processor''s own balance, with its fee.'),
        ('payouts', 'Transfers from the processor''s balance to your bank.'),
        ('ledger_breaks', 'Where the ledger differs from the processor''s balance.'),
        ('ledger', 'Money moved, before processing fees. Append-only.')
    ) AS t(relation, text) LOOP
        EXECUTE format('COMMENT ON %s tallyhook.%I IS %L',
            (SELECT CASE relkind WHEN 'v' THEN 'VIEW' ELSE 'TABLE' END FROM pg_class
                WHERE oid = ('tallyhook.' || r.relation)::regclass),
            r.relation, r.text);
    END LOOP;

    -- A `relation.column` entry overrides the entry for the bare column name.
    FOR r IN
        WITH glossary(name, text) AS (VALUES
            ('source', 'The configured source, as in /webhooks/{source}.'),
            ('account', 'The connected account. Null for the source''s own.'),
            ('livemode', 'False for test data.'),
            ('id', 'The processor''s id for the object.'),
            ('kind', 'The kind of object, such as subscription or payment.'),
            ('status', 'The status, in the processor''s own words.'),
            ('deleted', 'Whether the processor deleted the object. Final.'),
            ('metadata', 'Your own keys and values on the object.'),
            ('as_of', 'When the processor said that this was the state.'),
            ('version', 'Rises with each change of the row.'),
            ('uncertain', 'True if the row may be wrong: an ambiguous tie, a truncated snapshot, or an event at least as new that is failing, unapplied or not yet fetched.'),
            ('data', 'The processor''s object. Null after erasure.'),
            ('customer_id', 'The customer''s id. Null for a guest.'),
            ('subscription_id', 'The subscription''s id.'),
            ('payment_id', 'The payment''s id.'),
            ('invoice_id', 'The invoice''s id.'),
            ('payment_intent_id', 'The payment intent''s id.'),
            ('product_id', 'The product''s id.'),
            ('price_id', 'The price''s id.'),
            ('quantity', 'Units bought. Null for a metered price.'),
            ('email', 'The email address.'),
            ('name', 'The display name.'),
            ('active', 'Whether it can be bought.'),
            ('currency', 'The ISO code, in lower case.'),
            ('amount', 'The amount, in minor units.'),
            ('category', 'payment, refund, dispute, fee, payout or other.'),
            ('gross', 'What it added to the balance before fee and tax, in minor units. Negative if it took money out.'),
            ('fee', 'What the processor kept, in minor units. Negative if it was given back, and null if it is not known.'),
            ('tax', 'The tax that a merchant of record keeps, in minor units. Tax that you owe yourself is in gross and net.'),
            ('net', 'gross - fee - tax. Null if one of them is not known.'),
            ('payout_id', 'The payout that took it to the bank, if the processor says.'),
            ('exchange_rate', 'The charged amount times this gives gross. Null unless it was converted.'),
            ('balance_entries.id', 'The processor''s id for the entry, or for the object that states it.'),
            ('balance_entries.currency', 'The balance''s currency, which need not be the payment''s.'),
            ('balance_entries.type', 'The kind of entry, in the processor''s own words.'),
            ('balance_entries.object_id', 'The payment, refund, dispute, payout or other object whose money moved.'),
            ('arrival_date', 'When the processor expects it in the bank.'),
            ('entries_net', 'The net of the entries that it paid out. Null if the processor has not itemised it.'),
            ('ties_out', 'Whether entries_net equals amount. Null if the processor has not itemised it.'),
            ('ours', 'The ledger''s total, in minor units.'),
            ('theirs', 'The balance''s total, in minor units.'),
            ('ledger_breaks.kind', 'payment, refund, dispute or dispute_fee.'),
            ('ledger_breaks.payment_id', 'The payment''s id, or that of a refund or a dispute whose payment is not known.'),
            ('balance_entries.effective_at', 'When the balance changed.'),
            ('ledger_breaks.effective_at', 'When the earliest money that is not proved moved.'),
            ('fetched_at', 'When a fetch first failed to heal it. Null until then.'),
            ('unit_amount', 'The price of one unit, in minor units. Null if tiered.'),
            ('amount_captured', 'What was taken, in minor units.'),
            ('amount_due', 'What is asked, in minor units.'),
            ('amount_paid', 'What has been paid, in minor units.'),
            ('attempt_count', 'Attempts to collect so far.'),
            ('failure_code', 'Why the payment failed.'),
            ('current_period_start', 'The start of the billing period.'),
            ('current_period_end', 'The end of the billing period; the earliest, if items differ.'),
            ('cancel_at_period_end', 'Whether it will end with this period.'),
            ('cancel_at', 'When it is to end, if that is scheduled.'),
            ('subscriptions.paused', 'Whether billing is paused, which the status may not show.'),
            ('amount_refunded', 'What the ledger shows as refunded, in minor units.'),
            ('billing_reason', 'Why it was raised, in the processor''s words.'),
            ('lookup_key', 'The name by which your code knows it.'),
            ('interval', 'The unit of its billing period, such as month. Null if it does not recur.'),
            ('interval_count', 'How many of those units make a period.'),
            ('trial_end', 'When the trial ends or ended.'),
            ('ended_at', 'When it ended.'),
            ('mode', 'payment, subscription or setup.'),
            ('reference', 'Your reference for the purchase.'),
            ('event_id', 'The processor''s id for the event.'),
            ('object_id', 'The id of the object concerned.'),
            ('type', 'The type of the event or message.'),
            ('attempts', 'Attempts made since it was created or replayed.'),
            ('next_attempt_at', 'While pending, when it is next tried.'),
            ('last_error', 'The latest failure.'),
            ('failed_handler', 'The handler that failed its latest attempt, if one did.'),
            ('processed_at', 'When it took effect.'),
            ('created_at', 'When it was created.'),
            ('delivered_at', 'When the destination last accepted it.'),
            ('message_id', 'The message''s id, which is sent as webhook-id.'),
            ('handler', 'The handler''s name, if one is concerned.'),
            ('destination', 'The destination''s name, if one is concerned.'),
            ('pending', 'How many are waiting.'),
            ('oldest_pending', 'The age of the oldest that is waiting.'),
            ('dead', 'Open dead letters.'),
            ('checkouts.status', 'open, processing (complete, unpaid), paid, failed or expired.'),
            ('invoices.next_attempt_at', 'When the processor next tries to collect.'),
            ('events.id', 'The row''s number, for raw_body() and retry_now().'),
            ('events.occurred_at', 'When the processor says that it happened.'),
            ('events.received_at', 'When it was stored.'),
            ('events.origin', 'webhook, recovered (from the event list) or fetched (an object read from the API).'),
            ('events.status', 'pending, processed, dead or resolved.'),
            ('events.outcome', 'applied, stale (newer state was stored) or ignored (no state, or the other mode).'),
            ('events.payload', 'The event. Null if unreadable, pruned or erased.'),
            ('events.alone', 'Internal: runs in a transaction of its own.'),
            ('events.account', 'Internal: the account whose event list it was recovered from.'),
            ('events.overtaken', 'Internal: it is resolved or thin, and its object has newer state.'),
            ('events.customer_id', 'The customer that it names or is about, once a worker has read it.'),
            ('events.fingerprint', 'Internal: a second identity, where the event id is not signed.'),
            ('events.body_hash', 'Internal: finds the raw body, where the payload differs from it.'),
            ('events.handlers', 'Internal: the handlers that it reached when it last failed.'),
            ('events.has_job', 'Internal: it waits among the jobs, and not for a batch.'),
            ('events.replayed', 'Internal: how it was replayed, if it was.'),
            ('events.object_kind', 'The kind of its object. Null until a worker has read it, and empty if it does not say.'),
            ('events.request_livemode', 'Internal: the mode that its request told outside the body.'),
            ('events.ignored_livemode', 'Internal: its mode, if it was ignored for being of the other one.'),
            ('events.given_up', 'The handlers that killed it, and that resolve() then spared it from.'),
            ('events.thin', 'Internal: it names its object without describing it.'),
            ('events.record', 'Internal: what it changed.'),
            ('event_results.type', 'The event''s type.'),
            ('event_results.status', 'The event''s own: pending, processed, dead or resolved.'),
            ('event_results.customer_id', 'Its customer, or its payment''s.'),
            ('event_results.arrivals', 'How often the processor sent it. Null where no count is kept.'),
            ('event_results.failures', 'Failed attempts at it and at its messages, past ones too. Null where no count is kept.'),
            ('event_results.last_error', 'The last of those errors, even if a retry has passed.'),
            ('event_results.waiting', 'Its messages that a recipient has yet to take.'),
            ('event_results.dead', 'Its messages that are dead letters.'),
            ('signing_secrets.place', 'Where it stands in the source''s secrets, from 1.'),
            ('signing_secrets.fingerprint', 'The first four hex digits of its SHA-256.'),
            ('signing_secrets.last_matched_at', 'When a request was last signed with it.'),
            ('signing_secrets.last_needed_at', 'When a request last came that no other secret would have verified.'),
            ('shop_orders.number', 'The shop''s own, from the policy''s order_keys.'),
            ('shop_orders.status', 'pending, authorized, paid, failed, refunded or disputed.'),
            ('shop_orders.captured', 'What was taken, in minor units.'),
            ('shop_orders.refunded', 'How much of that was refunded.'),
            ('shop_orders.disputed', 'How much of that a chargeback has taken.'),
            ('shop_orders.payments', 'How many payments took money.'),
            ('shop_orders.fraud_warning', 'Whether a card''s issuer has reported one of them as likely fraud.'),
            ('shop_orders.uncertain', 'True if one of its objects is uncertain, or money came in a second currency.'),
            ('shop_orders.paid_twice', 'Whether two payments for it are both kept.'),
            ('queue.id', 'The event''s events.id.'),
            ('queue.state', 'new, in_line (behind an earlier event of its object), ready, leased or backing_off.'),
            ('queue.received_at', 'When it was stored.'),
            ('processed_events.twin_event_id', 'Another event that reports the same change.'),
            ('dead_letters.id', 'For replay() and resolve().'),
            ('dead_letters.died_at', 'When the last attempt failed.'),
            ('dead_letters.event_row', 'The event''s events.id.'),
            ('dead_letters.outbox_id', 'The delivery or waiting message. Null if the event itself failed.'),
            ('dead_letters.overtaken', 'The object''s status moved on before this message ran. Only replay with even_if_overtaken runs it.'),
            ('messages.id', 'Derived from the source, event id, object and type.'),
            ('messages.message', 'The message, as a handler receives it.'),
            ('deliveries.id', 'For redeliver().'),
            ('deliveries.status', 'pending, delivered, dead or resolved.'),
            ('handlers.name', 'The handler''s name.'),
            ('handlers.pattern', 'The message types that it wants, with commas between. * matches anything.'),
            ('handlers.function', 'The function, which takes one jsonb.'),
            ('handlers.paused', 'While true, its messages wait.'),
            ('audit_log.id', 'The entry''s number.'),
            ('audit_log.at', 'When it was done.'),
            ('audit_log.actor', 'The database role, and the tool if it was one of tallyhook''s.'),
            ('audit_log.action', 'The function that was called.'),
            ('audit_log.note', 'The operator''s note.'),
            ('audit_log.details', 'What was acted on, such as the error that it had.'),
            ('health.retrying', 'Pending events that have failed before.'),
            ('health.uncertain', 'Objects that are uncertain.'),
            ('health.lag_p50', 'Median time from occurred to processed over 15 minutes, rounded up by at most 19%.'),
            ('health.lag_p99', 'The same, at the 99th percentile.'),
            ('health.failure_rate', 'The fraction of attempts that failed over 15 minutes.'),
            ('health.last_received_at', 'When the last verified webhook came.'),
            ('health.last_reconciled_at', 'When reconciliation last finished without an error.'),
            ('health.reconcile_error', 'Why reconciliation or fetching is failing or paused.'),
            ('health.rebuilding', 'Objects of an older format that are still to be derived again.'),
            ('activity.minute', 'The start of the minute.'),
            ('activity.measure', 'received, processed or failed.'),
            ('activity.lag', 'For processed, the upper edge of a histogram bucket; otherwise zero.'),
            ('activity.count', 'Events, or failed attempts.'),
            ('rejections.reason', 'The code that the sender was given.'),
            ('rejections.count', 'Requests refused, ever.'),
            ('rejections.last_at', 'When the last was refused.'),
            ('drift.id', 'The finding''s number.'),
            ('drift.before', 'The stored object before. Null if it was missing.'),
            ('drift.after', 'The stored object after.'),
            ('drift.found_at', 'When it was corrected.'),
            ('user_id', 'The application''s id for the user. Null if nothing says whose it is.'),
            ('features', 'The features of the plan.'),
            ('handlers.after_commit', 'Whether it runs in a transaction of its own, once the event has committed.'),
            ('handlers.livemode', 'The only mode that it hears. Null for both.'),
            ('handlers.source', 'The only source that it hears. Null for all.'),
            ('dead_letters.queue', 'The queue whose consumer failed.'),
            ('queues.name', 'The queue''s name.'),
            ('queues.pattern', 'The message types that it wants, with commas between. * matches anything.'),
            ('queues.livemode', 'The only mode that it hears. Null for both.'),
            ('queues.source', 'The only source that it hears. Null for all.'),
            ('recipient_health.kind', 'handler, queue or destination.'),
            ('recipient_health.recipient', 'Its name.'),
            ('recipient_health.paused', 'Whether it is a handler that is paused.'),
            ('alerts.name', 'Which alert it is. The runbook has a section for each.'),
            ('alerts.source', 'The source that it is about, if it is about one.'),
            ('alerts.since', 'When the trouble began, as nearly as is known.'),
            ('alerts.detail', 'What is wrong, in words.'),
            ('alerts.recipient', 'The recipient that it is about, as kind:name.'),
            ('alert_thresholds.name', 'The alert''s name.'),
            ('alert_thresholds.at_least', 'How many it takes. Null if the alert counts nothing.'),
            ('alert_thresholds.duration', 'How long it must have lasted, or the time within which it counts.'),
            ('alert_thresholds.enabled', 'False if it is never raised.'),
            ('plans.name', 'The plan''s name.'),
            ('plans.products', 'The ids of its products or prices, each optionally as source:id, or for a connected account source:account:id.'),
            ('plans.grace', 'How long access outlasts a failed payment. Null for the policy''s.'),
            ('plans.lasts', 'How long a one-off purchase gives access. Null is for good.'),
            ('plans.limits', 'By name: a number, "unlimited", or {"each": number} for an add-on.'),
            ('plans.allowance', 'Credits that renew, by name: a number, or {"each": number} for each seat.'),
            ('plans.every', 'How often the allowance renews.'),
            ('plans.credits', 'Credits that are given once for each unit bought, by name.'),
            ('plans.per_seat', 'Whether only as many members of a team have it as were paid for.'),
            ('user_customers.linked', 'True if it is by a link, as for a customer that a checkout made.'),
            ('duplicate_subscriptions.plan', 'The plan''s name.'),
            ('duplicate_subscriptions.since', 'When it was noticed.'),
            ('members.team_id', 'The user id that pays.'),
            ('members.joined_at', 'When they were added.'),
            ('members.place', 'In order of joining, from 1.'),
            ('members.seated', 'False if the team has no plan, or its seats are taken by earlier members.'),
            ('credit_grants.name', 'The name of the credits.'),
            ('credit_grants.kind', 'allowance, pack, gift or overdraft.'),
            ('credit_grants.plan', 'The plan that gives them, if one does.'),
            ('credit_grants.amount', 'What it gives, less what refunds and chargebacks took back.'),
            ('credit_grants.used', 'What has been taken from it.'),
            ('credit_grants.remaining', 'What it adds to the balance. A debt is negative.'),
            ('credit_grants.starts_at', 'When it was bought or given, or its cycle began.'),
            ('credit_grants.expires_at', 'When what remains is lost. Null is never.'),
            ('credit_grants.id', 'The subscription or the order, if one gives it.'),
            ('credit_grants.note', 'What was said with a gift.'),
            ('credit_spends.name', 'The name of the credits.'),
            ('credit_spends.amount', 'What it took, after any adjustment.'),
            ('credit_spends.key', 'Your own key for the spend.'),
            ('credit_spends.at', 'When it was made.'),
            ('credit_spends.first_amount', 'What it took at first.'),
            ('credit_spends.taken_from', 'Each grant''s kind, source and id, and the amount that came from it.'),
            ('policy.default_plan', 'The plan that everybody has, if any.'),
            ('policy.user_claim', 'The claim of a browser''s token that has the user id.'),
            ('policy.user_keys', 'Where an object names its user, in order: reference, or metadata.NAME.'),
            ('policy.order_keys', 'Where an object has a shop''s order number, in order: reference, or metadata.NAME.'),
            ('policy.grace', 'How long access outlasts a failed payment.'),
            ('policy.test_mode', 'Whether test data gives access.'),
            ('policy.test_users', 'Users to whom test data gives access even so.'),
            ('grants.plan', 'The plan. Null if the product is in none.'),
            ('grants.state', 'trial, active, leaving, grace, paused, owned, given, pending, ended, refunded or disputed.'),
            ('grants.until', 'When access ends by itself, if it does.'),
            ('grants.uncertain', 'True if the object is uncertain, its period has been over for three days, or its product is not known.'),
            ('grants.period_start', 'When the period that it is in began. For a purchase, when its time begins.'),
            ('grants.period_end', 'When that period ends.'),
            ('grants.cut_off_at', 'When access ends if nothing more is heard of a subscription that renews.'),
            ('grants.reason', 'Why it has this state. The page on access lists the words.'),
            ('entitlements.subscription_id', 'The subscription. Null for a purchase.'),
            ('access_changes.plan', 'The plan. Null if the product is in none.'),
            ('access_changes.had_access', 'Whether the release before gave access.'),
            ('access_changes.has_access', 'Whether the new rules gave it.'),
            ('access_changes.previous_until', 'When access was to end.'),
            ('access_changes.until', 'When it ends by the new rules.'),
            ('access_changes.reason', 'Why, as in grants, or times_add_up.'),
            ('access_changes.id', 'The id of the subscription or purchase.'),
            ('access_changes.at', 'When the rebuild reached it.'),
            ('grants.kind', 'subscription, purchase or gift.'),
            ('grants.id', 'The id of the subscription or purchase. For a gift, the plan.'),
            ('purchases.id', 'The line''s id, which never changes once it is paid.'),
            ('purchases.order_id', 'The id of the checkout, invoice or transaction.'),
            ('purchases.amount', 'What the line cost, after discounts and with tax, in minor units.'),
            ('purchases.amount_returned', 'Its part of the refunds and chargebacks, in minor units.'),
            ('purchases.status', 'pending, paid, failed, refunded or disputed.'),
            ('purchases.paid_at', 'When the order was paid.'),
            ('purchases.uncertain', 'True if the order is uncertain, or its lines are not all known.'),
            ('subscription_history.at', 'When the processor says that it changed.'),
            ('subscription_history.items', 'The price_id, product_id and quantity of each item.'),
            ('subscription_history.cancel_at', 'When it was to end, if a cancellation was scheduled.'),
            ('subscription_history.paused', 'Whether it, or the collection of its payments, was paused.'),
            ('subscription_history.number', 'Counts the changes from 1, and so orders those of one second.'),
            ('ledger.id', 'The entry''s number.'),
            ('ledger.payment_id', 'The payment''s id, or the refund''s or dispute''s own if it has no payment.'),
            ('ledger.kind', 'payment, refund, dispute or dispute_fee.'),
            ('ledger.amount', 'Minor units. Positive towards the merchant.'),
            ('ledger.effective_at', 'When the money moved, as nearly as the snapshots say.'),
            ('ledger.posted_at', 'When the entry was written.')
        )
        SELECT c.relname, a.attname, coalesce(own.text, common.text) AS text
        FROM pg_class c
        JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT attisdropped
        LEFT JOIN glossary own ON own.name = c.relname || '.' || a.attname
        LEFT JOIN glossary common ON common.name = a.attname
        WHERE c.relnamespace = 'tallyhook'::regnamespace
            AND obj_description(c.oid, 'pg_class') IS NOT NULL
    LOOP
        EXECUTE format('COMMENT ON COLUMN tallyhook.%I.%I IS %L', r.relname, r.attname, r.text);
    END LOOP;
END $$;

COMMENT ON FUNCTION tallyhook.replay IS 'Tries a dead letter again, with fresh attempts. An overtaken one stays open, unless even_if_overtaken.';
COMMENT ON FUNCTION tallyhook.resolve IS 'Gives up what failed. If a handler killed the event, the rest of it still takes effect.';
COMMENT ON FUNCTION tallyhook.resolve_break IS 'Accepts a payment''s break, until its money moves again. It changes no entry.';
COMMENT ON FUNCTION tallyhook.retry_now IS 'Skips an event''s back-off. False if it is not pending.';
COMMENT ON FUNCTION tallyhook.redeliver IS 'Sends a delivery now, or again.';
COMMENT ON FUNCTION tallyhook.add_handler IS 'Adds or replaces a SQL handler. Left out, after_commit is true for a new one, and stays for another.';
COMMENT ON FUNCTION tallyhook.remove_handler IS 'Removes a handler, in SQL or in Rust, and gives up its waiting messages.';
COMMENT ON FUNCTION tallyhook.remove_destination IS 'Removes a destination that has left the config, and gives up its waiting messages.';
COMMENT ON FUNCTION tallyhook.rename_source IS 'Moves all that a source has to a new name. If a source has that name, the two are merged.';
COMMENT ON FUNCTION tallyhook.forget_account IS 'Lets a source take a key for another account or mode.';
COMMENT ON FUNCTION tallyhook.pause_handler IS 'Lets events commit while the handler''s messages wait.';
COMMENT ON FUNCTION tallyhook.resume_handler IS 'Resumes a handler, and runs its waiting messages.';
COMMENT ON FUNCTION tallyhook.raw_body IS 'The exact bytes received, by events.id.';
COMMENT ON FUNCTION tallyhook.timeline IS 'All that happened to an event, a customer or an object, in order.';
COMMENT ON FUNCTION tallyhook.timeline_of IS 'The timeline of the object of this kind, where kinds share an id.';
COMMENT ON FUNCTION tallyhook.has_access IS 'What can() says, by customer id. With livemode => false it asks about test data.';
COMMENT ON FUNCTION tallyhook.add_queue IS 'Adds a queue, or changes what it hears.';
COMMENT ON FUNCTION tallyhook.remove_queue IS 'Removes a queue, and gives up its waiting messages.';
COMMENT ON FUNCTION tallyhook.claim IS 'Leases the next messages of a queue: at most one for each object or user.';
COMMENT ON FUNCTION tallyhook.ack IS 'Marks a claimed message as done. False if the lease was lost.';
COMMENT ON FUNCTION tallyhook.nack IS 'Counts a failed attempt at a claimed message. False if the lease was lost.';
COMMENT ON FUNCTION tallyhook.retry_recipient IS 'Skips the back-off of a recipient''s failed messages. Returns the count.';
COMMENT ON FUNCTION tallyhook.rerun IS 'Sends a recipient the messages of a period or of one event, under new ids. Returns the count.';
COMMENT ON FUNCTION tallyhook.catch_up IS 'Sends a recipient the present state, as if it were new. Returns the count.';
COMMENT ON FUNCTION tallyhook.set_alert IS 'Changes the parts of an alert''s threshold that are given.';
COMMENT ON FUNCTION tallyhook.can IS 'Whether a user has a plan, feature or product.';
COMMENT ON FUNCTION tallyhook.access IS 'The grants that give a user access.';
COMMENT ON FUNCTION tallyhook.limit_of IS 'The greatest of a user''s limits of this name, plus their add-ons. Infinity if unlimited.';
COMMENT ON FUNCTION tallyhook.credits IS 'A user''s balance.';
COMMENT ON FUNCTION tallyhook.spend IS 'Takes the whole amount and is true, or takes nothing. The same key again takes no more.';
COMMENT ON FUNCTION tallyhook.adjust_spend IS 'Sets a spend to its real cost, which may overdraw. 0 undoes it.';
COMMENT ON FUNCTION tallyhook.give_credits IS 'Gives a user credits with no payment.';
COMMENT ON FUNCTION tallyhook.account_token IS 'The UUID that stands for a user in an app store''s purchases.';
COMMENT ON FUNCTION tallyhook.add_member IS 'Gives a user the features and limits of a team.';
COMMENT ON FUNCTION tallyhook.remove_member IS 'Takes a user out of a team.';
COMMENT ON FUNCTION tallyhook.forget_user IS 'Erases a user who has no customer or order: their id on spends, their teams and their given plans.';
COMMENT ON FUNCTION tallyhook.i_can IS 'What can() says of the user in the request''s token.';
COMMENT ON FUNCTION tallyhook.my_limit IS 'What limit_of() says of the user in the request''s token.';
COMMENT ON FUNCTION tallyhook.my_credits IS 'What credits() says of the user in the request''s token.';
COMMENT ON FUNCTION tallyhook.my_access IS 'What access() says of the user in the request''s token, without the processor''s ids.';
COMMENT ON FUNCTION tallyhook.define_plan IS 'Adds or replaces a plan.';
COMMENT ON FUNCTION tallyhook.remove_plan IS 'Removes a plan.';
COMMENT ON FUNCTION tallyhook.set_policy IS 'Changes the parts of the policy that are given.';
COMMENT ON FUNCTION tallyhook.link_user IS 'Says whose a customer, subscription or order is.';
COMMENT ON FUNCTION tallyhook.unlink_user IS 'Takes back a link.';
COMMENT ON FUNCTION tallyhook.give_plan IS 'Gives a user a plan with no payment. It never shortens an earlier gift.';
COMMENT ON FUNCTION tallyhook.take_plan IS 'Takes back a gift.';
COMMENT ON FUNCTION tallyhook.erase IS 'Erases a customer, or a guest''s object. Returns the number of objects, which is all that dry_run does.';
COMMENT ON FUNCTION tallyhook.grant_access IS 'Gives a role one level: self, app, support, operator, server or none.';
