//! The tutorial works as it is written, from an installed binary outside the checkout.

use tokio::process::Command;

use crate::dev;
use crate::support::*;

#[tokio::test]
#[ignore = "needs TALLYHOOK_INSTALLED, psql, curl and Python"]
async fn each_command_prints_what_the_tutorial_says() {
    let program = std::path::PathBuf::from(std::env::var_os("TALLYHOOK_INSTALLED").unwrap());
    let own_path = std::env::var("PATH").unwrap();
    let without_rust =
        own_path.split(':').filter(|folder| !std::path::Path::new(folder).join("cargo").exists());
    let path = format!(
        "{}:{}",
        program.parent().unwrap().display(),
        Vec::from_iter(without_rust).join(":")
    );
    let folder = dev::open_folder(0o755);
    let page = std::fs::read_to_string(project_file("docs/tutorial.md")).unwrap();
    let blocks = Vec::from_iter(
        page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()),
    );

    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let (mut running, mut application, mut printed, mut compared) = (None, None, String::new(), 0);
    for (language, text) in blocks {
        // Only the ports differ from a reader's, since those may be in use here.
        let admin =
            running.as_ref().map_or(String::new(), |(dev, _): &(Replica, _)| dev.admin.to_string());
        let text = text.replace("127.0.0.1:9090", &admin).replace("8000", &port.to_string());
        let mut shell = Command::new("bash");
        // A server must be the process itself, to get its signal.
        let script =
            if text.trim_end().contains('\n') { text.clone() } else { format!("exec env {text}") };
        shell.args(["-ec", &script]).current_dir(&folder).kill_on_drop(true).env_clear();
        shell.env("PATH", &path).env("TALLYHOOK_DATA_DIR", folder.path().join("data"));
        shell.envs(running.iter().map(|(_, url)| ("DATABASE_URL", url)));
        match language {
            "python" => std::fs::write(folder.path().join("app.py"), text).unwrap(),
            "sh" if text.starts_with("pip install") || text.starts_with("export DATABASE_URL") => {}
            "sh" if text.trim_end().ends_with("tallyhook dev") => {
                shell.envs(
                    ["TALLYHOOK_SERVER__LISTEN", "TALLYHOOK_ADMIN__LISTEN"]
                        .map(|name| (name, "127.0.0.1:0")),
                );
                running = Some(dev::start(&mut shell).await);
            }
            "sh" if text.starts_with("python3") => {
                application = Some(shell.stderr(std::process::Stdio::null()).spawn().unwrap());
                until("the page is served", async || {
                    std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
                })
                .await;
            }
            "sh" => printed = Ran::of(&mut shell).await.success(),
            _ => {
                let squeeze = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
                let expected = wildmatch::WildMatchPattern::<'…', '\0'>::new(&squeeze(&text));
                assert!(
                    expected.matches(&squeeze(&printed)),
                    "expected:\n{text}\nprinted:\n{printed}"
                );
                compared += 1;
            }
        }
    }
    assert!(compared >= 8 && application.is_some());
    let (mut dev, _) = running.unwrap();
    dev.terminate();
    assert!(dev.wait().await.unwrap().success());
}
