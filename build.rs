fn main() {
    // `sqlx::migrate!` embeds the folder, and Cargo cannot see that by itself.
    println!("cargo:rerun-if-changed=migrations");
}
