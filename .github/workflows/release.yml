# Builds the archives, the wheels, the npm packages and the image for a tag such as v0.3.0.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: The tag is the package's version
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml

  binaries:
    needs: version
    strategy:
      matrix:
        include:
          # A binary needs the glibc that it was built with, or a later one. These images have 2.28.
          - {runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu, image: quay.io/pypa/manylinux_2_28_x86_64}
          - {runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu, image: quay.io/pypa/manylinux_2_28_aarch64}
          - {runner: macos-15, target: aarch64-apple-darwin}
          - {runner: macos-15-intel, target: x86_64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.image }}
    timeout-minutes: 60
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v6
        with:
          node-version: 22
      - name: Install Rust
        run: |
          curl --proto '=https' --fail --silent --show-error https://sh.rustup.rs | sh -s -- -y --profile minimal
          echo "$HOME/.cargo/bin" >> "$GITHUB_PATH"
      - name: Build the wheel, and pack its binary for npm and as an archive
        run: |
          pipx run maturin build --release --strip --out packages
          target/release/tallyhook --version
          scripts/pack-npm target/release/tallyhook packages
          name="tallyhook-$TARGET-$GITHUB_REF_NAME"
          mkdir "$name"
          cp -R target/release/tallyhook README.md docs config "$name"
          tar -czf "packages/$name.tar.gz" "$name"
      - name: Keep one copy of the package that all platforms share
        if: matrix.target != 'x86_64-unknown-linux-gnu'
        run: rm packages/tallyhook-[0-9]*.tgz
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.target }}
          path: packages
          if-no-files-found: error

  image:
    needs: binaries
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
      - name: Build it, try it, and push it
        env:
          TOKEN: ${{ github.token }}
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
          docker build --tag "$image" .
          docker run --rm "$image" --version
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker push "$image"

  release:
    needs: [binaries, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          merge-multiple: true
      - name: Attach the packages and their checksums
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum -- tallyhook-* > SHA256SUMS
          notes="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/docs/how-to/upgrade.md"
          gh release create "$GITHUB_REF_NAME" ./tallyhook-* SHA256SUMS \
            --repo "$GITHUB_REPOSITORY" --verify-tag --notes "Read the [upgrade notes]($notes) first."
