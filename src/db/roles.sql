-- What each database role may do.

-- Levels are kept by name, so that they survive a dump. A role cannot be dropped while it has rights,
-- and every level may read the ledger or call `i_can`. So a role that may not is a new one with an old name.
CREATE OR REPLACE FUNCTION tallyhook.forget_dropped_roles() RETURNS void LANGUAGE sql
BEGIN ATOMIC
    DELETE FROM tallyhook.role_levels WHERE role NOT IN (
        SELECT pg_get_userbyid(grantee) FROM pg_class, aclexplode(relacl) WHERE oid = 'tallyhook.ledger'::regclass
        UNION ALL SELECT pg_get_userbyid(grantee) FROM pg_proc, aclexplode(proacl) WHERE oid = 'tallyhook.i_can'::regproc);
END;

-- Makes the schema's privileges match `role_levels`. It runs after every migration.
CREATE OR REPLACE FUNCTION tallyhook.apply_grants() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    holder record;
    retired text;
BEGIN
    PERFORM tallyhook.forget_dropped_roles();
    FOR holder IN
        SELECT 'PUBLIC' AS role, 'none' AS level
        UNION ALL
        SELECT quote_ident(g.role), g.level FROM tallyhook.role_levels g JOIN pg_roles r ON r.rolname = g.role
    LOOP
        EXECUTE format($sql$
            REVOKE ALL ON ALL TABLES IN SCHEMA tallyhook FROM %1$s;
            REVOKE ALL ON ALL SEQUENCES IN SCHEMA tallyhook FROM %1$s;
            REVOKE ALL ON ALL FUNCTIONS IN SCHEMA tallyhook FROM %1$s;
            REVOKE ALL ON SCHEMA tallyhook FROM %1$s
        $sql$, holder.role);
        CONTINUE WHEN holder.level = 'none';
        EXECUTE format($sql$
            GRANT USAGE ON SCHEMA tallyhook TO %1$s;
            GRANT EXECUTE ON FUNCTION tallyhook.i_can, tallyhook.my_limit, tallyhook.my_credits, tallyhook.my_access TO %1$s
        $sql$, holder.role);
        CONTINUE WHEN holder.level = 'self';
        EXECUTE format($sql$
            GRANT SELECT ON tallyhook.objects, tallyhook.customers, tallyhook.products,
                tallyhook.prices, tallyhook.subscriptions, tallyhook.invoices, tallyhook.payments,
                tallyhook.payment_intents, tallyhook.refunds, tallyhook.disputes, tallyhook.checkouts,
                tallyhook.subscription_items, tallyhook.entitlements, tallyhook.ledger,
                tallyhook.invoice_payments, tallyhook.plans, tallyhook.policy, tallyhook.grants,
                tallyhook.purchases, tallyhook.subscription_history, tallyhook.queues,
                tallyhook.balance_entries, tallyhook.payouts, tallyhook.ledger_breaks, tallyhook.shop_orders,
                tallyhook.members, tallyhook.user_customers, tallyhook.duplicate_subscriptions, tallyhook.credit_grants, tallyhook.credit_spends TO %1$s;
            GRANT EXECUTE ON FUNCTION tallyhook.has_access, tallyhook.can, tallyhook.access, tallyhook.limit_of,
                tallyhook.credits, tallyhook.spend, tallyhook.adjust_spend, tallyhook.add_member, tallyhook.remove_member,
                tallyhook.account_token, tallyhook.link_user, tallyhook.unlink_user, tallyhook.claim, tallyhook.ack, tallyhook.nack TO %1$s;
            -- Those views call these.
            GRANT EXECUTE ON FUNCTION tallyhook.compare_payment, tallyhook.user_of_attempt, tallyhook.seats_of_team, tallyhook.credit_grants_of TO %1$s
        $sql$, holder.role);
        CONTINUE WHEN holder.level = 'app';
        EXECUTE format($sql$
            GRANT SELECT ON tallyhook.events, tallyhook.bodies, tallyhook.processed_events,
                tallyhook.dead_letters, tallyhook.messages, tallyhook.deliveries,
                tallyhook.waiting_messages, tallyhook.handlers, tallyhook.audit_log, tallyhook.health,
                tallyhook.destination_health, tallyhook.activity, tallyhook.rejections,
                tallyhook.drift, tallyhook.queue, tallyhook.recipient_health, tallyhook.alerts,
                tallyhook.alert_thresholds, tallyhook.access_changes, tallyhook.event_results, tallyhook.signing_secrets TO %1$s;
            GRANT EXECUTE ON FUNCTION tallyhook.raw_body, tallyhook.timeline, tallyhook.timeline_of,
                tallyhook.subject_of_event, tallyhook.find_alerts TO %1$s;
            -- `send --wait` and the SQL behind the console's pages use these.
            GRANT EXECUTE ON FUNCTION tallyhook.progress_of, tallyhook.find, tallyhook.belongings, tallyhook.person_access, tallyhook.access_summaries,
                tallyhook.users_of, tallyhook.orders_of, tallyhook.kept_of, tallyhook.ledger_of, tallyhook.failures_of, tallyhook.error_pattern TO %1$s;
            GRANT SELECT ON tallyhook.letters, tallyhook.loose_ends, tallyhook.actions, tallyhook.summaries, tallyhook.uncertain_objects,
                tallyhook.sent_messages, tallyhook.unclaimed, tallyhook.unplanned, tallyhook.gifts, tallyhook.recipients, tallyhook.misnamed_products TO %1$s;
            -- `tallyhook report` reads these.
            GRANT EXECUTE ON FUNCTION tallyhook.app_stores TO %1$s;
            GRANT SELECT ON tallyhook.stored_balance, tallyhook.balance_periods,
                tallyhook.unproved_payments, tallyhook.excused, tallyhook.book_sources, tallyhook.unpriced_payments, tallyhook.resolved_money_events, tallyhook.book_accounts, tallyhook.ledger_as_balance TO %1$s
        $sql$, holder.role);
        CONTINUE WHEN holder.level = 'support';
        EXECUTE format($sql$
            GRANT EXECUTE ON FUNCTION tallyhook.replay, tallyhook.resolve, tallyhook.retry_now,
                tallyhook.redeliver, tallyhook.pause_handler, tallyhook.resume_handler,
                tallyhook.erase, tallyhook.define_plan, tallyhook.remove_plan, tallyhook.set_policy,
                tallyhook.give_plan, tallyhook.take_plan, tallyhook.give_credits, tallyhook.forget_user, tallyhook.add_queue, tallyhook.remove_queue,
                tallyhook.retry_recipient, tallyhook.rerun, tallyhook.catch_up, tallyhook.set_alert,
                tallyhook.resolve_break, tallyhook.remove_destination, tallyhook.rename_source, tallyhook.forget_account TO %1$s
        $sql$, holder.role);
        FOR retired IN
            SELECT oid::regprocedure FROM pg_proc
            WHERE pronamespace = 'tallyhook'::regnamespace AND proname ~ '_as_released$' AND prosecdef
        LOOP
            EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', retired, holder.role);
        END LOOP;
        CONTINUE WHEN holder.level = 'operator';
        EXECUTE format($sql$
            GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA tallyhook TO %1$s;
            GRANT USAGE ON ALL SEQUENCES IN SCHEMA tallyhook TO %1$s;
            GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA tallyhook TO %1$s;
            REVOKE INSERT, UPDATE, DELETE ON tallyhook.role_levels, tallyhook.migrations, tallyhook.definitions,
                tallyhook.audit_log FROM %1$s;
            REVOKE UPDATE, DELETE ON tallyhook.ledger FROM %1$s
        $sql$, holder.role);
    END LOOP;
    -- A view's reader needs the right to its functions. To call one by name also takes the right to the schema.
    GRANT EXECUTE ON FUNCTION tallyhook.claim_rank, tallyhook.gives_access, tallyhook.sold_as(text, text, text, text),
        tallyhook.entitled_as, tallyhook.add_time, tallyhook.end_of_earlier_passes TO PUBLIC;
END $$;

CREATE OR REPLACE FUNCTION tallyhook.grant_access(role text, level text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF level IS NULL OR level NOT IN ('none', 'self', 'app', 'support', 'operator', 'server') THEN
        RAISE EXCEPTION 'unknown level %; use self, app, support, operator, server or none', level;
    END IF;
    IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = role) THEN
        RAISE EXCEPTION 'role % does not exist', role USING ERRCODE = 'undefined_object';
    END IF;
    IF role = (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = 'tallyhook.role_levels'::regclass) THEN
        RAISE EXCEPTION 'role % owns tallyhook''s tables, and already has every right', role;
    END IF;
    PERFORM tallyhook.refuse(format('the level %s would let any visitor in the role %s read about every customer', level, name), 'Give it the level self.')
    FROM tallyhook.browser_roles r WHERE level NOT IN ('none', 'self') AND pg_has_role(r.oid, role, 'MEMBER');
    EXECUTE format('GRANT SELECT ON tallyhook.ledger TO %I', role);
    INSERT INTO tallyhook.role_levels VALUES (role, level)
    ON CONFLICT ON CONSTRAINT role_levels_pkey DO UPDATE SET level = excluded.level;
    PERFORM tallyhook.apply_grants();
    PERFORM tallyhook.audit('grant_access', NULL, NULL, NULL, jsonb_build_object('role', role, 'level', level));
END $$;
