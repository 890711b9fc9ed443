//! A message as one line for Slack's incoming webhooks.

use serde_json::json;

use crate::billing::message::Message;
use crate::payload::one_line;

pub fn body(message: &Message) -> Vec<u8> {
    // Slack makes mentions and links only of what stands between `<` and `>`.
    let text =
        one_line(&line(message)).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    json!({"text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false})
        .to_string()
        .into()
}

fn line(message: &Message) -> String {
    let field = |name: &str| message.object[name].as_str();
    let of_source =
        if message.source.is_empty() { String::new() } else { format!(" ({})", message.source) };
    let [name, detail] = ["name", "detail"].map(|name| field(name).unwrap_or_default());
    match message.r#type.as_str() {
        "tallyhook.alert.raised" => format!("Alert: {name}{of_source}. {detail}"),
        "tallyhook.alert.cleared" => {
            let of_recipient = field("recipient").map(|name| format!(" ({name})"));
            format!("Cleared: {name}{}", of_recipient.unwrap_or(of_source))
        }
        message_type => {
            let user = message.user_id.as_ref().map(|id| format!("user {id}"));
            let mode = (!message.livemode).then_some("test mode");
            let facts = [
                field("id").or(field("number")),
                field("plan"),
                field("status").or(field("state")),
                user.as_deref(),
                mode,
            ];
            let facts = Vec::from_iter(facts.into_iter().flatten()).join(", ");
            format!("{message_type}{of_source}: {facts}").trim_end_matches([':', ' ']).into()
        }
    }
}
