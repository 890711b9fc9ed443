FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# A server is given its database, so it has no use for `dev`, `drill` or a Postgres of its own.
RUN cargo build --release --locked --no-default-features

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/tallyhook /usr/local/bin/
USER 65532:65532
EXPOSE 8080 9090
# With no shell in between, SIGTERM reaches the binary.
ENTRYPOINT ["tallyhook"]
CMD ["serve"]
