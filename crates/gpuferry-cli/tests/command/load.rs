//! `gpuferry load`.

use crate::shell::Shell;

fn with_model() -> Shell {
    let header = br#"{"w":{"dtype":"F32","shape":[1000,1000],"data_offsets":[0,4000000]}}"#;
    let (shell, len) = (Shell::new(), (header.len() as u64).to_le_bytes());
    shell.write("model.safetensors", &[&len[..], header, &vec![1; 4_000_000]].concat());
    shell
}

#[test]
fn it_gives_the_size_the_rate_and_the_limit() {
    let shell = with_model();
    let report: serde_json::Value = serde_json::from_str(&shell.text("load . --json")).unwrap();
    let result = &report["results"][0];
    assert_eq!((result["tensors"].as_u64(), result["bytes"].as_u64()), (Some(1), Some(4_000_000)));
    assert!(result["value"].as_f64() > Some(0.0) && result["link_rate"].as_f64() > Some(0.0));
    assert!(["disk", "host", "link"].contains(&result["limit"].as_str().unwrap()));
    let text = shell.text("load model.safetensors --timeline");
    assert!(
        text.contains("4.0 MB") && text.contains("Limit: ") && text.contains("workers, up"),
        "{text}"
    );
}

#[test]
fn it_refuses_other_files_and_overwrites_none_of_the_models() {
    let shell = with_model();
    shell.write("pointer.safetensors", b"version https://git-lfs.github.com/spec/v1\n");
    shell.refuses("", "load pointer.safetensors", 1, &["pointer.safetensors", "git lfs pull"]);
    let shards = Vec::from_iter((0..300).map(|at| format!(r#""{at}": "{at}.shard""#)));
    shell.write("index.json", format!(r#"{{"weight_map": {{{}}}}}"#, shards.join(",")).as_bytes());
    for at in 0..300 {
        let header = format!(r#"{{"{at}":{{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}}}"#);
        shell.write(
            &format!("{at}.shard"),
            &[&header.len().to_le_bytes(), header.as_bytes()].concat(),
        );
    }
    shell.refuses("ulimit -n 256;", "load index.json", 1, &[".shard", "ulimit -n"]);
    shell.refuses("", "load missing", 1, &["can't read missing"]);
    shell.refuses("", "load . --trace model.safetensors", 1, &["would overwrite"]);
}
