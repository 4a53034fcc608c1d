# Written by `make generate`, from the types in stream_rater/events.
asyncapi: 3.0.0
info:
  title: stream-rater
  version: 0.1.0
  description: Consumes finished games, and publishes ratings exactly once. An input may be plain JSON,
    a CloudEvent in either mode, or framed by a Schema Registry. If the service has a topic prefix, it
    is prepended to every topic name.
  license:
    name: MIT
defaultContentType: application/json
servers:
  local:
    host: 127.0.0.1:9092
    protocol: kafka
channels:
  game-finished:
    address: game-finished
    summary: Games to rate.
    messages:
      game-finished:
        name: game-finished
        payload:
          $ref: '#/components/schemas/GameFinished'
        bindings:
          kafka:
            key:
              type:
              - string
              - 'null'
              description: Any, or none.
  rating-command:
    address: rating-command
    summary: Corrections to apply.
    messages:
      rating-command:
        name: rating-command
        payload:
          anyOf:
          - $ref: '#/components/schemas/SetRating'
          - $ref: '#/components/schemas/AdjustRating'
          - $ref: '#/components/schemas/FixRating'
          - $ref: '#/components/schemas/UnfixRating'
          - $ref: '#/components/schemas/ImportPlayers'
          - $ref: '#/components/schemas/VoidGames'
          - $ref: '#/components/schemas/BanPlayer'
          - $ref: '#/components/schemas/UnbanPlayer'
          - $ref: '#/components/schemas/ForgetPlayer'
          - $ref: '#/components/schemas/StartSeason'
          - $ref: '#/components/schemas/PromoteModel'
          - $ref: '#/components/schemas/DeletePool'
          - $ref: '#/components/schemas/ResumePool'
          - $ref: '#/components/schemas/BeginRebuild'
          - $ref: '#/components/schemas/RebuildPart'
          - $ref: '#/components/schemas/SwitchToRebuild'
          - $ref: '#/components/schemas/AbandonRebuild'
        bindings:
          kafka:
            key:
              type:
              - string
              - 'null'
              description: Any, or none.
  rating-changed:
    address: rating-changed
    summary: Rating changes.
    messages:
      rating-changed:
        name: rating-changed
        payload:
          $ref: '#/components/schemas/RatingChanged'
        bindings:
          kafka:
            key:
              type:
              - string
              - 'null'
              description: The player's id.
  calibration-metric:
    address: calibration-metric
    summary: Forecast quality.
    messages:
      calibration-metric:
        name: calibration-metric
        payload:
          $ref: '#/components/schemas/CalibrationMetric'
        bindings:
          kafka:
            key:
              type:
              - string
              - 'null'
              description: The pool.
  command-result:
    address: command-result
    summary: Command results.
    messages:
      command-result:
        name: command-result
        payload:
          $ref: '#/components/schemas/CommandResult'
        bindings:
          kafka:
            key:
              type:
              - string
              - 'null'
              description: The command's id.
  dead-letter:
    address: dead-letter
    summary: Rejected input records.
    messages:
      dead-letter:
        name: dead-letter
        headers:
          $ref: '#/components/schemas/Refusal'
        contentType: application/octet-stream
        payload:
          description: The rejected record's value.
        bindings:
          kafka:
            key:
              type:
              - string
              - 'null'
              description: The rejected record's key.
operations:
  receive-game-finished:
    action: receive
    channel:
      $ref: '#/channels/game-finished'
  receive-rating-command:
    action: receive
    channel:
      $ref: '#/channels/rating-command'
  send-rating-changed:
    action: send
    channel:
      $ref: '#/channels/rating-changed'
  send-calibration-metric:
    action: send
    channel:
      $ref: '#/channels/calibration-metric'
  send-command-result:
    action: send
    channel:
      $ref: '#/channels/command-result'
  send-dead-letter:
    action: send
    channel:
      $ref: '#/channels/dead-letter'
components:
  schemas:
    GameFinished:
      title: GameFinished
      description: A finished game. Set `players` or `teams`, and `result` or `ranks`.
      type: object
      properties:
        game_id:
          description: Unique in its pool. 7 and "7" are the same id.
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        finished_at:
          description: RFC 3339 with an offset, epoch seconds or epoch milliseconds.
          anyOf:
          - type: string
            format: date-time
          - description: Epoch seconds or milliseconds. A language's zero or minimum time is invalid.
            anyOf:
            - minimum: 100000000
              exclusiveMaximum: 10000000000
            - minimum: 31536000000
            - exclusiveMaximum: -31536000000
            type: number
            minimum: -58979923200000
            exclusiveMaximum: 253370764800000
        pool:
          description: The set of players who are rated together.
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
          default: default
        players:
          description: One player per side.
          anyOf:
          - type: array
            items:
              anyOf:
              - type: string
                maxLength: 256
                minLength: 1
              - type: integer
          - type: 'null'
          default: null
        teams:
          description: The players of each side.
          anyOf:
          - type: array
            items:
              type: array
              items:
                anyOf:
                - type: string
                  maxLength: 256
                  minLength: 1
                - type: integer
              minItems: 1
          - type: 'null'
          default: null
        result:
          description: The result of a game with two sides.
          anyOf:
          - enum:
            - 0-1
            - 1-0
            - 1/2-1/2
          - type: 'null'
          default: null
        ranks:
          description: One rank per side. Lower is better, and equal ranks tie.
          anyOf:
          - type: array
            items:
              type: integer
              minimum: -2147483648
              exclusiveMaximum: 2147483648
          - type: 'null'
          default: null
        scores:
          description: One score per side.
          anyOf:
          - type: array
            items:
              type: number
              minimum: -1000000000000000.0
              maximum: 1000000000000000.0
          - type: 'null'
          default: null
        prior_ratings:
          description: The initial ratings of new players, by player id.
          anyOf:
          - type: object
            additionalProperties:
              minimum: -100000
              maximum: 100000
              type: number
          - type: 'null'
          default: null
        shares:
          description: The fraction of the game played, by player id.
          anyOf:
          - type: object
            additionalProperties:
              type: number
              minimum: 0
              maximum: 1
          - type: 'null'
          default: null
        rated:
          description: False for an unrated or abandoned game.
          type: boolean
          default: true
        neutral:
          description: False if the first side is white or at home.
          anyOf:
          - type: boolean
          - type: 'null'
          default: null
        rate_if_late:
          description: Rate the game even if it is older than the deduplication window.
          type: boolean
          default: false
        context:
          description: The game's conditions, such as its map or mode. The service ignores an entry of
            another shape.
          type:
          - object
          - 'null'
          additionalProperties:
            type:
            - string
            - integer
            - boolean
          default: null
        attributes:
          description: What each player played as, such as a hero or a role, by player id. The service
            ignores an entry of another shape.
          type:
          - object
          - 'null'
          additionalProperties:
            type: object
            additionalProperties:
              type:
              - string
              - integer
              - boolean
          default: null
        stats:
          description: What each player did, such as kills and deaths, by player id. The service ignores
            an entry of another shape.
          type:
          - object
          - 'null'
          additionalProperties:
            type: object
            additionalProperties:
              type:
              - number
              - boolean
          default: null
        parties:
          description: The player ids of each group of teammates who queued together. The service ignores
            an entry of another shape.
          type:
          - array
          - 'null'
          items:
            type: array
            items:
              type:
              - string
              - integer
            uniqueItems: true
          default: null
      required:
      - game_id
      - finished_at
      allOf:
      - description: Either `players` or `teams` lists at least two sides, with no duplicate player.
        anyOf:
        - allOf:
          - required:
            - players
            properties:
              players:
                type: array
                minItems: 2
                maxItems: 50000
                uniqueItems: true
          - properties:
              teams:
                maxItems: 0
        - allOf:
          - required:
            - teams
            properties:
              teams:
                type: array
                minItems: 2
                maxItems: 50000
                uniqueItems: true
                items:
                  uniqueItems: true
          - properties:
              players:
                maxItems: 0
      - description: A game has `result` (for two sides) or `ranks`. An unrated one may have neither.
        anyOf:
        - allOf:
          - required:
            - result
            properties:
              result:
                type: string
          - properties:
              ranks:
                type: 'null'
              players:
                maxItems: 2
              teams:
                maxItems: 2
              scores:
                minItems: 2
                maxItems: 2
        - allOf:
          - required:
            - ranks
            properties:
              ranks:
                type: array
                minItems: 2
          - properties:
              result:
                type: 'null'
        - allOf:
          - required:
            - rated
            properties:
              rated:
                type: boolean
                const: false
          - properties:
              result:
                type: 'null'
              ranks:
                type: 'null'
    SetRating:
      title: SetRating
      description: Set the rating of an existing or new player.
      type: object
      properties:
        type:
          enum:
          - set
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        player:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        rating:
          minimum: -100000
          maximum: 100000
          type: number
        deviation:
          description: Unchanged if omitted.
          anyOf:
          - type: number
            exclusiveMinimum: 0
            maximum: 10000
          - type: 'null'
          default: null
        peak:
          description: Replaces the peak rating, and any floor earned by it.
          anyOf:
          - minimum: -100000
            maximum: 100000
            type: number
          - type: 'null'
          default: null
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - player
      - rating
      additionalProperties: false
    AdjustRating:
      title: AdjustRating
      description: Add `points`, which may be negative, to a player's rating.
      type: object
      properties:
        type:
          enum:
          - adjust
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        player:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        points:
          minimum: -100000
          maximum: 100000
          type: number
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - player
      - points
      additionalProperties: false
    FixRating:
      title: FixRating
      description: Fix a bot's rating, so that its games change only its opponents' ratings.
      type: object
      properties:
        type:
          enum:
          - fix
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        player:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        rating:
          minimum: -100000
          maximum: 100000
          type: number
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - player
      - rating
      additionalProperties: false
    UnfixRating:
      title: UnfixRating
      description: Let games change a fixed rating again.
      type: object
      properties:
        type:
          enum:
          - unfix
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        player:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - player
      additionalProperties: false
    ImportPlayers:
      title: ImportPlayers
      description: Import players from another rating system.
      type: object
      properties:
        type:
          enum:
          - import
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        players:
          type: array
          items:
            $ref: '#/components/schemas/LadderRow'
          maxItems: 10000
          minItems: 1
        overwrite:
          description: Replace existing ratings.
          type: boolean
          default: false
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - players
      additionalProperties: false
    LadderRow:
      title: LadderRow
      description: One player of a rating import.
      type: object
      properties:
        player:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        rating:
          minimum: -100000
          maximum: 100000
          type: number
        deviation:
          description: Derived from `games` if omitted.
          anyOf:
          - type: number
            exclusiveMinimum: 0
            maximum: 10000
          - type: 'null'
          default: null
        games:
          type: integer
          minimum: 0
          maximum: 1000000000
          default: 30
        peak:
          anyOf:
          - minimum: -100000
            maximum: 100000
            type: number
          - type: 'null'
          default: null
        last_game_at:
          description: The time of the import if omitted.
          anyOf:
          - type: string
            format: date-time
          - description: Epoch seconds or milliseconds. A language's zero or minimum time is invalid.
            anyOf:
            - minimum: 100000000
              exclusiveMaximum: 10000000000
            - minimum: 31536000000
            - exclusiveMaximum: -31536000000
            type: number
            minimum: -58979923200000
            exclusiveMaximum: 253370764800000
          - type: 'null'
          default: null
      required:
      - player
      - rating
      additionalProperties: false
    VoidGames:
      title: VoidGames
      description: Revert the rating deltas of games. Set `game_ids`, or `since` and optionally `until`.
      type: object
      properties:
        type:
          enum:
          - void
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        game_ids:
          type: array
          items:
            anyOf:
            - type: string
              maxLength: 256
              minLength: 1
            - type: integer
          maxItems: 10000
          default: []
        since:
          description: The inclusive lower bound of `finished_at`.
          anyOf:
          - type: string
            format: date-time
          - description: Epoch seconds or milliseconds. A language's zero or minimum time is invalid.
            anyOf:
            - minimum: 100000000
              exclusiveMaximum: 10000000000
            - minimum: 31536000000
            - exclusiveMaximum: -31536000000
            type: number
            minimum: -58979923200000
            exclusiveMaximum: 253370764800000
          - type: 'null'
          default: null
        until:
          description: The exclusive upper bound of `finished_at`.
          anyOf:
          - type: string
            format: date-time
          - description: Epoch seconds or milliseconds. A language's zero or minimum time is invalid.
            anyOf:
            - minimum: 100000000
              exclusiveMaximum: 10000000000
            - minimum: 31536000000
            - exclusiveMaximum: -31536000000
            type: number
            minimum: -58979923200000
            exclusiveMaximum: 253370764800000
          - type: 'null'
          default: null
        dry_run:
          description: Only count the affected games and players.
          type: boolean
          default: false
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      additionalProperties: false
      allOf:
      - description: Either `game_ids`, or `since` and optionally `until`.
        anyOf:
        - allOf:
          - required:
            - game_ids
            properties:
              game_ids:
                type: array
                minItems: 1
          - properties:
              since:
                type: 'null'
              until:
                type: 'null'
        - required:
          - since
          properties:
            since:
              not:
                type: 'null'
            game_ids:
              maxItems: 0
    BanPlayer:
      title: BanPlayer
      description: Void a player's games for all other players, and remove the player from the leaderboard.
      type: object
      properties:
        type:
          enum:
          - ban
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        player:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        since:
          description: If omitted, the entire deduplication window.
          anyOf:
          - type: string
            format: date-time
          - description: Epoch seconds or milliseconds. A language's zero or minimum time is invalid.
            anyOf:
            - minimum: 100000000
              exclusiveMaximum: 10000000000
            - minimum: 31536000000
            - exclusiveMaximum: -31536000000
            type: number
            minimum: -58979923200000
            exclusiveMaximum: 253370764800000
          - type: 'null'
          default: null
        dry_run:
          description: Only count the affected games and players.
          type: boolean
          default: false
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - player
      additionalProperties: false
    UnbanPlayer:
      title: UnbanPlayer
      description: Rate a player's new games again. Games that the ban voided stay voided.
      type: object
      properties:
        type:
          enum:
          - unban
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        player:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - player
      additionalProperties: false
    ForgetPlayer:
      title: ForgetPlayer
      description: Remove a player from queries and history.
      type: object
      properties:
        type:
          enum:
          - forget
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        player:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - player
      additionalProperties: false
    StartSeason:
      title: StartSeason
      description: Archive the final standings, shrink ratings towards `middle`, and increase deviations.
      type: object
      properties:
        type:
          enum:
          - season
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        ending:
          description: The name under which the ending season is archived.
          type: string
          maxLength: 256
          minLength: 1
        pull:
          description: The fraction of the distance to `middle` by which each rating moves.
          type: number
          minimum: 0
          maximum: 1
          default: 0.25
        middle:
          description: The mean rating if omitted.
          anyOf:
          - minimum: -100000
            maximum: 100000
            type: number
          - type: 'null'
          default: null
        widen:
          description: Added to each deviation in quadrature.
          type: number
          minimum: 0
          maximum: 10000
          default: 60.0
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - ending
      additionalProperties: false
    PromoteModel:
      title: PromoteModel
      description: Make a shadow model live, and the live model a shadow model.
      type: object
      properties:
        type:
          enum:
          - promote
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        model:
          type: string
          maxLength: 256
          minLength: 1
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - model
      additionalProperties: false
    DeletePool:
      title: DeletePool
      description: Delete a pool with its ratings, so that it does not count towards `max_pools`.
      type: object
      properties:
        type:
          enum:
          - delete-pool
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        dry_run:
          description: Only count the pool's players and games.
          type: boolean
          default: false
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      additionalProperties: false
    ResumePool:
      title: ResumePool
      description: 'Resume a halted pool: retry or skip the entry that failed, then apply the later entries.'
      type: object
      properties:
        type:
          enum:
          - resume
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        offset:
          description: The ledger offset at which the pool is halted.
          type: integer
          minimum: 0
          maximum: 9223372036854775807
        skip:
          description: Skip the failed entry instead of retrying it.
          type: boolean
          default: false
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - offset
      additionalProperties: false
    BeginRebuild:
      title: BeginRebuild
      description: Start buffering the pool's games and commands, to apply them to the rebuilt pool later.
      type: object
      properties:
        type:
          enum:
          - rebuild-begin
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      additionalProperties: false
    RebuildPart:
      title: RebuildPart
      description: One chunk of the serialized rebuilt pool, as of the start of the rebuild.
      type: object
      properties:
        type:
          enum:
          - rebuild-part
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        rebuild:
          description: The `command_id` of the `rebuild-begin`.
          type: string
          maxLength: 256
          minLength: 1
        number:
          type: integer
          minimum: 0
          exclusiveMaximum: 16384
        data:
          type: string
          contentEncoding: base64
          maxLength: 873816
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - rebuild
      - number
      - data
      additionalProperties: false
    SwitchToRebuild:
      title: SwitchToRebuild
      description: Apply the buffered entries to the rebuilt pool, and replace the live pool with it.
      type: object
      properties:
        type:
          enum:
          - rebuild-switch
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        rebuild:
          description: The `command_id` of the `rebuild-begin`.
          type: string
          maxLength: 256
          minLength: 1
        parts:
          type: integer
          minimum: 1
          maximum: 16384
        other_settings:
          description: The rebuild used new settings instead of the historical ones.
          type: boolean
          default: false
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - rebuild
      - parts
      additionalProperties: false
    AbandonRebuild:
      title: AbandonRebuild
      description: Discard the buffered entries and the chunks of a rebuild.
      type: object
      properties:
        type:
          enum:
          - rebuild-abandon
        command_id:
          description: Unique in its pool. A duplicate only returns the original result.
          type: string
          maxLength: 256
          minLength: 1
        pool:
          anyOf:
          - type: string
            maxLength: 256
            minLength: 1
          - type: integer
        asked_by:
          description: The requesting person or system.
          type: string
          maxLength: 256
          minLength: 1
        why:
          type: string
          maxLength: 2000
          minLength: 1
        rebuild:
          description: The `command_id` of the `rebuild-begin`.
          type: string
          maxLength: 256
          minLength: 1
      required:
      - type
      - command_id
      - pool
      - asked_by
      - why
      - rebuild
      additionalProperties: false
    RatingChanged:
      title: RatingChanged
      description: One change of one player's rating. The key is the player's id.
      type: object
      properties:
        pool:
          type: string
        player:
          type: string
        game_id:
          description: Null if no single game is the cause.
          anyOf:
          - type: string
          - type: 'null'
        finished_at:
          description: The timestamp of the game, or of the other cause.
          type: string
        reason:
          description: '`game`; the name of a correction, such as `void`; `model` if another model became
            live; or `recalculated` after an algorithm change.'
          type: string
        version:
          description: The sequence number of the player's changes in the pool, from 1.
          type: integer
        before:
          description: The `after` of the player's previous change. Null if an algorithm change has altered
            the rating since that change was published.
          anyOf:
          - type: number
          - type: 'null'
        after:
          type: number
        deviation:
          description: The uncertainty of the rating, in points.
          type: number
        expected:
          description: The side's expected score, from 0 to 1.
          anyOf:
          - type: number
          - type: 'null'
        score:
          description: The side's score, from 0 to 1.
          anyOf:
          - type: number
          - type: 'null'
        provisional:
          type: boolean
        team:
          description: The player's side in a team game, from 1.
          anyOf:
          - type: integer
          - type: 'null'
          default: null
        command_id:
          description: The id of the causing command.
          anyOf:
          - type: string
          - type: 'null'
          default: null
      required:
      - pool
      - player
      - game_id
      - finished_at
      - reason
      - version
      - before
      - after
      - deviation
      - expected
      - score
      - provisional
    CalibrationMetric:
      title: CalibrationMetric
      description: The forecast quality of a pool's models over one window of games. The key is the pool.
      type: object
      properties:
        pool:
          type: string
        first_game:
          description: The first game's number among the pool's rated games, from 1.
          type: integer
        until:
          description: The latest `finished_at` in the pool.
          type: string
        live:
          description: The model whose ratings are published.
          type: string
        population:
          $ref: '#/components/schemas/Population'
        learned:
          description: The learned parameters, by model.
          type: object
          additionalProperties:
            type: object
            additionalProperties:
              type: number
        advice:
          description: Null unless a model measures the drift.
          anyOf:
          - $ref: '#/components/schemas/Advice'
          - type: 'null'
        draw_parameter:
          description: The learned v in draw = v * sqrt(win * loss).
          anyOf:
          - type: number
          - type: 'null'
          default: null
        features:
          description: The largest learned effects of `stats`, `context`, `attributes` and `parties`.
            Null if the pool has none. After a pool's first 100 games, also null unless the window has
            a game whose number is a multiple of 100.
          anyOf:
          - $ref: '#/components/schemas/LearnedFeatures'
          - type: 'null'
          default: null
        games:
          type: integer
        draws:
          type: number
        draw_forecasts:
          description: The number of games that had a draw probability.
          type: integer
          default: 0
        expected_draws:
          description: The sum of those probabilities, to compare with `draws`.
          type: number
          default: 0.0
        first_side_games:
          description: The number of non-neutral games.
          type: integer
        first_side_score:
          description: The first side's total score in non-neutral games.
          type: number
        models:
          description: Scores by model (live model first), then by non-empty cohort.
          type: object
          additionalProperties:
            type: object
            propertyNames:
              enum:
              - active
              - newcomers
              - returning
            additionalProperties:
              $ref: '#/components/schemas/Scores'
      required:
      - pool
      - first_game
      - until
      - live
      - population
      - learned
      - advice
      - games
      - draws
      - first_side_games
      - first_side_score
      - models
    Population:
      title: Population
      description: 'The pool''s players when the window closed.


        An active player has a game within 30 days of the pool''s latest game, and is not a bot.'
      type: object
      properties:
        players:
          type: integer
        provisional:
          type: integer
        active:
          type: integer
        mean_active_rating:
          anyOf:
          - type: number
          - type: 'null'
        lowest_bucket:
          description: The rating at which `buckets` starts.
          type: integer
        buckets:
          description: The player count per 100 rating points.
          type: array
          items:
            type: integer
        stride:
          description: 'The sampling interval: the statistics use every n-th player.'
          type: integer
      required:
      - players
      - provisional
      - active
      - mean_active_rating
      - lowest_bucket
      - buckets
      - stride
    Advice:
      title: Advice
      description: 'The K factors recommended for rating the pool with Elo, derived from the measured
        drift.


        K is Elo''s step size: the maximum rating delta of one game.'
      type: object
      properties:
        drift:
          description: The standard deviation of the change in skill per game, in points.
          type: number
        k:
          description: The optimal fixed K for players with 30 games or more.
          type: number
        k_floor:
          description: The recommended minimum of a K that decreases with the game count.
          type: number
      required:
      - drift
      - k
      - k_floor
    LearnedFeatures:
      title: LearnedFeatures
      description: What a model has learned about `stats`, `context`, `attributes` and `parties`.
      type: object
      properties:
        stats:
          type: array
          items:
            $ref: '#/components/schemas/StatWeight'
        keys:
          type: array
          items:
            $ref: '#/components/schemas/KeyEffect'
        parties:
          description: A party member's advantage in points, by party size.
          type: object
          additionalProperties:
            type: number
        ignored:
          description: The number of features ignored past a limit on keys or distinct values.
          type: integer
      required:
      - stats
      - keys
      - parties
      - ignored
    StatWeight:
      title: StatWeight
      description: The evidence on a player's skill, in points, from one standard deviation of a stat.
      type: object
      properties:
        stat:
          type: string
        role:
          description: Null for the players without a role.
          anyOf:
          - type: string
          - type: 'null'
        games:
          type: integer
        player_weight:
          description: The weight against teammates.
          type: number
        side_weight:
          description: The weight against the other sides.
          type: number
      required:
      - stat
      - role
      - games
      - player_weight
      - side_weight
    KeyEffect:
      title: KeyEffect
      description: The effects of one key of `context` or `attributes`, in points.
      type: object
      properties:
        field:
          enum:
          - attributes
          - context
        key:
          type: string
        values:
          description: The number of tracked values.
          type: integer
        offset_deviation:
          description: The standard deviation of a player's own offset for a value.
          type: number
        familiarity:
          description: The effect of twice the experience with a value.
          type: number
        effects:
          description: The effect of each value. Empty for `context`.
          type: object
          additionalProperties:
            type: number
      required:
      - field
      - key
      - values
      - offset_deviation
      - familiarity
      - effects
    Scores:
      title: Scores
      description: One model's summed forecast scores. A multi-sided game counts as the mean over its
        pairs.
      type: object
      properties:
        games:
          type: integer
        log_loss:
          description: The sum, in nats. A draw is half a win.
          type: number
        log_loss_squares:
          type: number
        brier:
          description: The sum of (score - expected score) squared.
          type: number
        decisive:
          description: The number of games that were not drawn.
          type: number
        correct:
          description: Decisive games won by the favourite. A game with no favourite counts half.
          type: number
        bins:
          $ref: '#/components/schemas/Bins'
        gains:
          description: The gains over `elo` and over the live model.
          type: object
          additionalProperties:
            $ref: '#/components/schemas/Gain'
      required:
      - games
      - log_loss
      - log_loss_squares
      - brier
      - decisive
      - correct
      - bins
      - gains
    Bins:
      title: Bins
      description: Sums in ten bins of the favourite's expected score, each 0.05 wide, starting at 0.5.
      type: object
      properties:
        games:
          type: array
          items:
            type: number
        expected:
          type: array
          items:
            type: number
        scored:
          type: array
          items:
            type: number
      required:
      - games
      - expected
      - scored
    Gain:
      title: Gain
      description: The count, sum and sum of squares of another model's per-game log-loss minus this model's.
      type: object
      properties:
        games:
          type: integer
        sum:
          type: number
        squares:
          type: number
      required:
      - games
      - sum
      - squares
    CommandResult:
      title: CommandResult
      description: The result of a command. The key is `command_id`.
      type: object
      properties:
        command_id:
          type: string
        pool:
          type: string
        type:
          type: string
        asked_by:
          type: string
        why:
          type: string
        at:
          description: When the command was appended to the ledger.
          type: string
        status:
          enum:
          - applied
          - refused
        message:
          description: A summary of the effect, or the reason for the rejection.
          type: string
        changes:
          description: The number of rating-changed events caused.
          type: integer
          default: 0
        counts:
          description: The counts in `message`, by name.
          type: object
          additionalProperties:
            type: integer
          default: {}
        repeated:
          description: True if the command was a duplicate, and this is the original result.
          type: boolean
          default: false
      required:
      - command_id
      - pool
      - type
      - asked_by
      - why
      - at
      - status
      - message
    Refusal:
      title: Refusal
      description: The headers that are added to a dead letter. Each value is UTF-8 text.
      type: object
      properties:
        stream-rater.topic:
          type: string
        stream-rater.partition:
          type: string
          pattern: ^[0-9]+$
        stream-rater.offset:
          description: With the topic and partition, this identifies duplicates.
          type: string
          pattern: ^[0-9]+$
        stream-rater.reason:
          $ref: '#/components/schemas/Reason'
        stream-rater.message:
          type: string
        stream-rater.truncated:
          description: The record was too large, and was truncated.
          type: string
          default: 'false'
          enum:
          - 'true'
          - 'false'
      required:
      - stream-rater.topic
      - stream-rater.partition
      - stream-rater.offset
      - stream-rater.reason
      - stream-rater.message
    Reason:
      title: Reason
      description: The reason codes of dead letters. The values are public.
      enum:
      - conflict
      - in_the_future
      - invalid
      - malformed
      - too_large
      - too_late
      - too_many_pools
