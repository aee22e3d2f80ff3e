//! A Hugging Face model card.

use serde_json::json;

use super::duel::figures;
use super::ledger::title;
use super::markup::{fenced, markdown, markdown_table};
use super::page::{size, word};
use crate::hub::SCHEME;
use crate::record::Operation;
use crate::workflow::{Card, Summary};

/// `ORG/NAME`, if it was imported from the Hub.
fn hub_name(summary: &Summary) -> Option<String> {
    let address = summary.parameters["source"].as_str()?.strip_prefix(SCHEME)?;
    Some(address.split('@').next()?.split('/').take(2).collect::<Vec<_>>().join("/"))
}

pub fn card(Card { lineage, ledger }: &Card) -> String {
    // Only the nearest Hub models are bases: their own cards name what lies behind them.
    let (own, mut reached) = (&lineage[0], std::collections::HashSet::from([lineage[0].record]));
    let (mut bases, mut steps) = (Vec::new(), Vec::new());
    for summary in lineage.iter().filter(|summary| summary.finding.is_none()) {
        match hub_name(summary).filter(|_| summary.record != own.record) {
            _ if !reached.contains(&summary.record) => {}
            Some(name) => bases.extend((!bases.contains(&name)).then_some(name)),
            None => {
                reached.extend(summary.inputs.iter().map(|input| input.record));
                steps.extend(summary.recipe.is_some().then_some(summary));
            }
        }
    }
    let has = |operations: &[Operation]| steps.iter().any(|step| operations.contains(&step.operation));
    let relation = match (
        has(&[Operation::Merge, Operation::Fuse, Operation::Graft]),
        has(&[Operation::Quantize, Operation::Convert]),
    ) {
        (true, _) => "merge",
        (_, true) => "quantized",
        _ => "finetune",
    };
    let mut card = String::from("---\n");
    if !bases.is_empty() {
        card += &format!("base_model: {}\nbase_model_relation: {relation}\n", json!(bases));
    }
    card +=
        &format!("tags: {}\n---\n\n", if own.kind == "gguf" { json!(["scruple", "gguf"]) } else { json!(["scruple"]) });
    card += &format!("# {}\n\n", markdown(own.name.rsplit(['/', ':']).next().unwrap_or_default()));
    card += &markdown_table(
        &["File", ">Size", "SHA-256"],
        own.files.iter().map(|file| vec![file.path.clone(), size(file.size), file.sha256.to_string()]),
    );
    card += &format!("\nVerification: {}.\n\n## Scores\n\n", own.status.unwrap_or("unverified"));

    let mut rows = Vec::new();
    for (column, sign) in [("PPL", "PPL "), ("KLD", "KLD "), ("Tasks", " passed")] {
        let scores = ledger.protocols.iter().filter_map(|table| {
            let (row, stated) = (&table.standings[0], figures(&table.standings[0].figures));
            let part = stated.split(", ").find(|part| part.contains(sign))?.trim_start_matches(sign).to_owned();
            Some(vec![column.into(), part, word(&row.identity), title(table)])
        });
        let scores: Vec<_> = scores.collect();
        rows.extend(if scores.is_empty() {
            vec![vec![column.into(), "not measured".into(), "unverified".into(), String::new()]]
        } else {
            scores
        });
    }
    card += &markdown_table(&["Column", ">Score", "Identity", "Protocol"], rows);
    card += "\nPerplexity and KLD rank builds. Only a duel on tasks shows that one is better.\n";
    for step in steps.iter().rev() {
        let inputs: Vec<_> = step
            .inputs
            .iter()
            .enumerate()
            .map(|(at, input)| {
                let name_of = |summary: &Summary| {
                    hub_name(summary).or(input.id.starts_with(&input.name).then(|| word(&summary.operation)))
                };
                let name = lineage.iter().find(|summary| summary.record == input.record).and_then(name_of);
                format!("{at}. {} (`{}`)\n", markdown(name.as_deref().unwrap_or(&input.name)), &input.id[..12])
            })
            .collect();
        // A quantization's record also lists every tensor's type, which the file itself shows.
        let parameters =
            if step.operation == Operation::Quantize { &step.parameters["request"] } else { &step.parameters };
        card += &format!(
            "\n## Recipe: {}\n\n{}\n{}",
            word(&step.operation),
            inputs.concat(),
            fenced("json", &format!("{parameters:#}"))
        );
    }
    card
}
