fn main() -> std::process::ExitCode {
    tallyhook::internal::main()
}
