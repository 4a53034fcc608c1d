apiVersion: v2
name: stream-rater
description: "A streaming rating service: finished games in through Kafka, ratings out exactly once."
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
keywords: [rating, elo, glicko, kafka]
