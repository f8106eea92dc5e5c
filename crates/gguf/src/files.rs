//! How GGUF files are named: by their quantisation, and by their place in a split set.

use std::path::Path;

use anyhow::{Result, bail};

/// What is taken when several quantisations are on offer and none is named, as in llama.cpp.
const USUAL_TAG: &str = "Q4_K_M";

pub fn is_gguf(path: impl AsRef<Path>) -> bool {
    path.as_ref().extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

/// Every file of the set that a name such as `x-00002-of-00003.gguf` belongs to. Any other name stands alone.
pub fn split_set(name: &str) -> Vec<String> {
    let parts = || {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (prefix, number) = rest.rsplit_once('-')?;
        let parse = |digits: &str| digits.parse::<u16>().ok().filter(|_| digits.len() == 5);
        let count = parse(count)?;
        let names = (1..=count).map(|number| format!("{prefix}-{number:05}-of-{count:05}.gguf"));
        (1..=count).contains(&parse(number)?).then(|| names.collect())
    };
    parts().unwrap_or_else(|| vec![name.into()])
}

/// The first file of the model that `tag` names, by its quantisation or its file name. With no tag, that of the only
/// model or else of the usual one.
pub fn choose_model(names: &[String], tag: Option<&str>) -> Result<String> {
    let is_model = |name: &&String| is_gguf(name) && !is_companion(&file_name(name));
    let mut models: Vec<String> = names.iter().filter(is_model).map(|name| split_set(name).remove(0)).collect();
    // The shortest name wins, so that Q4_K_M is not taken for UD-Q4_K_M.
    models.sort_by_key(|name| (file_name(name).len(), name.clone()));
    models.dedup();
    let wanted = tag.unwrap_or(USUAL_TAG);
    let matching = models.iter().find(|name| split_set(name).iter().any(|part| has_tag(part, wanted)));
    match (matching, &models[..]) {
        (Some(name), _) => Ok(name.clone()),
        (None, [only]) if tag.is_none() => Ok(only.clone()),
        (None, []) => bail!("it has no GGUF model"),
        _ => bail!(
            "it has no GGUF file tagged {wanted}; add a colon and the tag or name of one of {}",
            models.join(", ")
        ),
    }
}

/// A vision tower, an importance matrix or a draft head, which lie beside a model.
fn is_companion(file_name: &str) -> bool {
    file_name.contains("mmproj") || ["imatrix", "mtp-", "."].iter().any(|start| file_name.starts_with(start))
}

fn file_name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or(path).to_lowercase()
}

/// Only as a whole word: F16 is not in BF16, nor Q4_K in Q4_K_M.
fn has_tag(path: &str, tag: &str) -> bool {
    let path = path.to_lowercase();
    path.match_indices(&tag.to_lowercase()).any(|(at, tag)| {
        let before = path[..at].chars().next_back();
        let after = path[at + tag.len()..].chars().next();
        before.is_none_or(|letter| "-._/".contains(letter)) && after.is_none_or(|letter| "-./".contains(letter))
    })
}
