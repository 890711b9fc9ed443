//! The manual's page on ORMs, run by the ORMs themselves. `.ci/run` installs them.

use std::path::Path;

use tokio::process::Command;

use crate::docs::blocks;
use crate::support::*;

const PAGE: &str = "docs/how-to/use-an-orm.md";

/// After two deploys. The user 42 has the plan, and the order 1042 is paid.
async fn deployed() -> (App, tempfile::TempDir) {
    let app = App::start("").await;
    for _ in 0..2 {
        app.sql(&blocks(PAGE, "sql")[0]).await;
    }
    app.sql("SELECT give_plan('42', 'pro')").await;
    app.apply(&[&adas_order(json!({"metadata": {"order_id": "1042"}}))]).await;
    (app, tempfile::tempdir().unwrap())
}

async fn run(app: &App, folder: &Path, program: impl AsRef<Path>, arguments: &[&str]) -> String {
    let mut command = Command::new(program.as_ref());
    Ran::of(command.args(arguments).current_dir(folder).env("DATABASE_URL", &app.url))
        .await
        .success()
}

#[tokio::test]
#[ignore = "needs Node.js, and `npm ci` in tests/outside"]
async fn drizzle_pushes_its_own_tables_and_leaves_ours() {
    let (app, folder) = deployed().await;
    let (folder, modules) = (folder.path(), project_file("tests/outside/node_modules"));
    std::os::unix::fs::symlink(&modules, folder.join("node_modules")).unwrap();
    let schema = "import { integer, pgTable } from 'drizzle-orm/pg-core'; export const users = pgTable('users', { id: integer() });";
    std::fs::write(folder.join("schema.ts"), schema).unwrap();
    std::fs::write(folder.join("drizzle.config.ts"), &blocks(PAGE, "ts")[0]).unwrap();
    run(&app, folder, modules.join(".bin/drizzle-kit"), &["push", "--force"]).await;
    app.check("SELECT to_regclass('public.users'), count(*) FROM events", "users|1").await;
    let ask = "import { sql } from 'drizzle-orm'; import { drizzle } from 'drizzle-orm/node-postgres';
        const db = drizzle(process.env.DATABASE_URL), userId = 42;
        console.log((await db.execute(sql`SELECT tallyhook.can(${userId}, 'export')`)).rows[0].can); process.exit()";
    assert_has(&run(&app, folder, "node", &["--input-type=module", "-e", ask]).await, "true");
}

#[tokio::test]
#[ignore = "needs Django in target/venv"]
async fn django_migrates_and_reads_a_view() {
    let (app, folder) = deployed().await;
    std::fs::create_dir(folder.path().join("shop")).unwrap();
    std::fs::write(folder.path().join("shop/models.py"), &blocks(PAGE, "python")[0]).unwrap();
    let script = "
import os, django, psycopg.conninfo
from django.conf import settings
from django.core.management import call_command
url = psycopg.conninfo.conninfo_to_dict(os.environ['DATABASE_URL'])
database = {'ENGINE': 'django.db.backends.postgresql', 'NAME': url.pop('dbname'), 'OPTIONS': url}
settings.configure(INSTALLED_APPS=['shop'], DATABASES={'default': database})
django.setup()
call_command('makemigrations', 'shop', verbosity=0)
call_command('migrate', verbosity=0)
from shop.models import ShopOrder, can
print(ShopOrder.objects.get(number='1042').status, can(42, 'export'), can(7, 'export'))";
    let python = project_file("target/venv/bin/python");
    assert_eq!(run(&app, folder.path(), python, &["-c", script]).await.trim(), "paid True False");
}

#[tokio::test]
#[ignore = "needs Ruby with Active Record"]
async fn rails_dumps_only_its_own_schema_and_reads_a_view() {
    let (app, folder) = deployed().await;
    let script = format!(
        "require 'active_record'; ActiveRecord::Base.establish_connection(ENV['DATABASE_URL'])
         {}
         ActiveRecord::Base.connection.create_table(:users)
         ActiveRecord::Tasks::DatabaseTasks.structure_dump(ActiveRecord::Base.connection_db_config, 'structure.sql')
         print [ShopOrder.find('1042').status, can?(42, 'export'), can?(7, 'export')].join(' ')",
        blocks(PAGE, "ruby")[0]
    );
    assert_eq!(run(&app, folder.path(), "ruby", &["-e", &script]).await.trim(), "paid true false");
    let dump = std::fs::read_to_string(folder.path().join("structure.sql")).unwrap();
    assert!(dump.contains("CREATE TABLE public.users") && !dump.contains("tallyhook"), "{dump}");
}
