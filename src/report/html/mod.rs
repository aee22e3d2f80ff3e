//! One self-contained page. All data goes in as JSON, and the script writes it only as text.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::ledger::title;
use super::lineage::headline;
use crate::record::{Operation, Product, Role};
use crate::tensor::layer_of;
use crate::workflow::{Overview, Summary};

/// A tensor's layer, if it has one, and the rest of its name.
fn place(name: &str) -> (Option<usize>, &str) {
    let (layer, rest) = layer_of(name).map_or((None, name), |(_, layer, rest)| (Some(layer), &rest[1..]));
    (layer, rest.trim_end_matches(".weight"))
}

/// For each kind of tensor, its value in each layer. Those outside the layers have one value, under `-`.
fn by_layer<'a>(values: impl Iterator<Item = (&'a str, Value)>) -> BTreeMap<&'a str, BTreeMap<String, Value>> {
    let mut kinds = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (name, value) in values {
        let (layer, kind) = place(name);
        kinds.entry(kind).or_default().insert(layer.map_or("-".into(), |layer| layer.to_string()), value);
    }
    kinds
}

pub fn html(Overview { records, ledger, flips, diff }: &Overview) -> String {
    let places: HashMap<_, _> = records.iter().zip(0_usize..).map(|(summary, at)| (summary.record, at)).collect();
    let node = |summary: &Summary| {
        let inputs = |wanted: &dyn Fn(Role) -> bool| {
            summary
                .inputs
                .iter()
                .filter(|input| wanted(input.role))
                .filter_map(|input| places.get(&input.record))
                .collect::<Vec<_>>()
        };
        let types =
            summary.parameters["types"].as_object().filter(|_| summary.operation == Operation::Quantize).map(|types| {
                by_layer(types.iter().flat_map(|(dtype, names)| {
                    names.as_array().into_iter().flatten().filter_map(move |name| Some((name.as_str()?, json!(dtype))))
                }))
            });
        json!({
            "id": &summary.id[..12],
            "name": summary.name,
            "operation": summary.operation,
            "headline": headline(summary),
            "status": summary.status,
            "inputs": inputs(&|_| true),
            "subjects": inputs(&|role| role == Role::Subject),
            "types": types,
            "duel": if let Some(Product::Duel(duel)) = &summary.finding {
                json!({ "verdict": duel.verdict, "columns": duel.columns, "signals": duel.signals, "flips": flips.get(&summary.record) })
            } else {
                Value::Null
            },
        })
    };
    let table = |table: &crate::verdict::ledger::Table| {
        let row = |row: &crate::verdict::ledger::Row| json!({ "node": places.get(&row.record), "row": row });
        json!({ "title": title(table), "rows": table.standings.iter().chain(&table.barred).map(row).collect::<Vec<_>>() })
    };
    let diff = diff.as_ref().map(|diff| {
        let changes =
            diff.tensors.iter().filter_map(|tensor| Some((tensor.name.as_str(), json!(tensor.figures?.relative_l2))));
        json!({ "a": diff.a, "b": diff.b, "changes": by_layer(changes) })
    });
    let data = json!({ "nodes": records.iter().map(node).collect::<Vec<_>>(), "tables": ledger.protocols.iter().map(table).collect::<Vec<_>>(), "diff": diff });
    // With no `<` in it, the data cannot end its element or open a comment.
    let data = data.to_string().replace('<', "\\u003c");
    let (style, script) = (include_str!("page.css"), include_str!("page.js"));
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>Model builds</title>
<style>{style}</style>
<body>
<noscript>This page draws itself with a script. It loads nothing from anywhere.</noscript>
<script id="data" type="application/json">{data}</script>
<script>{script}</script>
</html>
"#
    )
}
