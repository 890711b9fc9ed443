CREATE TABLE IF NOT EXISTS users (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL UNIQUE,
    projects integer NOT NULL DEFAULT 0,
    renders integer NOT NULL DEFAULT 0
);
