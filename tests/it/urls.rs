//! Connection URLs mean what they mean to psql, or say that they do not.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tempfile::NamedTempFile;

use crate::support::*;

fn authority() -> (CertifiedIssuer<'static, KeyPair>, NamedTempFile) {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, issuer.pem()).unwrap();
    (issuer, file)
}

#[tokio::test]
async fn a_given_authority_is_checked_and_the_systems_can_be_named() {
    let database = Database::alone("").await;
    let ((issuer, right), (_, wrong)) = (authority(), authority());
    let key = KeyPair::generate().unwrap();
    let parameters = CertificateParams::new(["127.0.0.1".into()]).unwrap();
    let certificate = parameters.signed_by(&key, &issuer).unwrap();
    let migrate = async |query: &str, system: &NamedTempFile| {
        database.configure(&format!("database.url = '{}?{query}'", database.url));
        let mut command = database.command(&["migrate"]);
        Ran::of(command.env("SSL_CERT_FILE", system.path()).env_remove("SSL_CERT_DIR")).await
    };
    assert_has(&migrate("channel_binding=require", &right).await.failure(), "does not support TLS");

    // Only Postgres's own user can write to its folder.
    for (name, pem) in [("server.crt", certificate.pem()), ("server.key", key.serialize_pem())] {
        let lines = format!("SELECT string_to_table('{pem}', E'\\n')");
        database.sql(&format!("COPY ({lines}) TO PROGRAM 'umask 077; cat > {name}'")).await;
    }
    database.sql("ALTER SYSTEM SET ssl = on").await;
    database.sql("SELECT pg_reload_conf()").await;
    database.until("SHOW ssl", "on").await;

    let trusting =
        |file: &NamedTempFile| format!("sslmode=require&sslrootcert={}", file.path().display());
    migrate(&trusting(&right), &wrong).await.success();
    assert_has(&migrate(&trusting(&wrong), &right).await.failure(), "certificate");
    migrate("sslrootcert=system", &right).await.success();
    assert_has(&migrate("sslrootcert=system", &wrong).await.failure(), "certificate");
    assert_has(&migrate("channel_binding=require", &wrong).await.err, "`channel_binding`");
}

#[tokio::test]
async fn an_ignored_parameter_is_named_and_its_value_is_not() {
    let database = Database::new("").await;
    database.configure(&format!("database.url = '{}?ssl_mode=hunter2'", database.url));
    for command in ["migrate", "check"] {
        let Ran { ok, out, err } = database.run(&[command]).await;
        let said = out + &err;
        assert!(ok && !said.contains("hunter2"), "{said}");
        assert_has(&said, "the parameter `ssl_mode` of `database.url` is ignored");
    }
}

#[tokio::test]
#[ignore = "needs PgBouncer"]
async fn a_pooler_without_prepared_statements_is_named_with_what_to_change() {
    let database = Database::new("").await;
    let pooler = Pooler::start(&database, 0).await;
    let url = database.url_at(&format!("127.0.0.1:{}", pooler.port));
    database.configure(&format!("database.url = '{url}'"));
    assert_has(&database.run(&["migrate"]).await.failure(), "max_prepared_statements = 200");
}
