# promptopt train task_lm=endpoint task_lm.url=http://localhost:8000/v1 task_lm.name=MODEL
# Any OpenAI-compatible server. Needs the `endpoint` extra.
name: ""
url: ""
