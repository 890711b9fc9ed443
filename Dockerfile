FROM rust:1.95-bookworm AS build
WORKDIR /src
# The dependencies are built first, against empty sources, so that this layer outlives a change to the code.
# A server is given its database, so it has no use for `dev`, `drill` or a Postgres of its own.
COPY Cargo.toml Cargo.lock ./
COPY core/Cargo.toml core/
RUN mkdir -p src core/src tests/it benches/speed \
    && touch src/lib.rs core/src/lib.rs tests/it/main.rs benches/speed/main.rs \
    && echo 'fn main() {}' > src/main.rs \
    && cargo build --release --locked --no-default-features
COPY core/src core/src
COPY src src
COPY migrations migrations
COPY config config
# A copy keeps its own date, by which Cargo would take it for built.
RUN touch src/lib.rs src/main.rs core/src/lib.rs \
    && cargo build --release --locked --no-default-features

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/tallyhook /usr/local/bin/
USER 65532:65532
# The container's loopback is out of reach. Publish this port only to a private network.
ENV TALLYHOOK_ADMIN__LISTEN=0.0.0.0:9090
EXPOSE 8080 9090
# A migration may run for long before anything listens.
HEALTHCHECK --interval=5s --timeout=3s --start-period=15m \
    CMD curl --fail --silent "http://127.0.0.1:${TALLYHOOK_ADMIN__LISTEN##*:}/healthz"
# With no shell in between, SIGTERM reaches the binary.
ENTRYPOINT ["tallyhook"]
CMD ["serve"]
