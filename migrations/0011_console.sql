-- What the console keeps, and how it finds a buyer. No table is rewritten.

-- The email addresses anywhere in a processor's object, up to 20. Looking at what stands around
-- each `@` is far quicker than parsing it, and works for every processor.
CREATE FUNCTION tallyhook.emails_in(data text) RETURNS text[] LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    parts constant text[] := string_to_array(data, '@');
    email text;
    emails text[] := '{}';
BEGIN
    FOR at IN 2 .. least(cardinality(parts), 1000) LOOP
        email := btrim(split_part(parts[at - 1], '"', -1) || '@' || split_part(parts[at], '"', 1));
        IF octet_length(email) <= 320 AND strpos(email, ' ') = 0 AND email <> ALL (emails) THEN
            emails := emails || email;
            EXIT WHEN cardinality(emails) = 20;
        END IF;
    END LOOP;
    RETURN emails;
END $$;

-- Those addresses as the index has them. What `lower` does beyond ASCII depends on the locale, so
-- such letters are left out, and a search compares them afterwards.
CREATE FUNCTION tallyhook.email_keys(data text) RETURNS text[] LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    listed text := array_to_string(tallyhook.emails_in(data), ' ');
BEGIN
    IF octet_length(listed) > length(listed) THEN
        listed := regexp_replace(listed, '[^ -~]', '', 'g');
    END IF;
    RETURN string_to_array(lower(listed COLLATE "C"), ' ');
END $$;

-- Sessions that were signed out, until their cookies would have run out.
CREATE TABLE tallyhook.ended_sessions (
    id text PRIMARY KEY,
    ended_at timestamptz NOT NULL DEFAULT now()
);

-- What each form for dead letters has done, however often it was sent. A row is kept for a day.
CREATE TABLE tallyhook.console_forms (
    id text PRIMARY KEY,
    action text NOT NULL,
    closed bigint NOT NULL,
    overtaken bigint NOT NULL,
    was_reported boolean NOT NULL DEFAULT false,
    sent_at timestamptz NOT NULL DEFAULT now()
);
